//! The JSON Schema keywords that hold subschemas.

use serde_json::{Map, Value};

/// Keywords whose value maps names to schemas.
pub const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
pub const PROPERTIES: [&str; 2] = ["properties", "patternProperties"];
/// Keywords whose value is a schema or a list of schemas, for a value's items or fields.
pub const PARTS: [&str; 4] = [
    "additionalProperties",
    "items",
    "prefixItems",
    "additionalItems",
];
/// Keywords whose value is a list of schemas for the value itself.
pub const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

pub type Schema = Map<String, Value>;

/// The values of the maps under these keywords.
pub fn named<'a>(schema: &'a Schema, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    (keywords.iter())
        .filter_map(|&keyword| schema.get(keyword)?.as_object())
        .flat_map(Map::values)
}

/// The items of the lists under these keywords. Any other value counts as a list of one.
pub fn listed<'a>(schema: &'a Schema, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    (keywords.iter())
        .filter_map(|&keyword| schema.get(keyword))
        .flat_map(|value| match value {
            Value::Array(schemas) => schemas.as_slice(),
            schema => std::slice::from_ref(schema),
        })
}
