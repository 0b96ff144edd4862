//! Readies a client's JSON Schema for llguidance, which refuses the keywords that it lacks.

use serde_json::{Map, Value, json};

use super::survey::Survey;

/// Keywords whose value maps names to schemas.
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
pub const PROPERTIES: [&str; 2] = ["properties", "patternProperties"];
/// Keywords whose value is a schema or a list of schemas, for the parts of a value.
pub const PARTS: [&str; 4] = [
    "additionalProperties",
    "items",
    "prefixItems",
    "additionalItems",
];
/// Keywords whose value is a list of schemas for the value itself.
const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

pub type Schema = Map<String, Value>;

pub fn prepare(schema: Value) -> Result<Value, String> {
    let merges_objects = Survey::of(&schema)?.merges_objects;
    let mut root = match schema {
        Value::Object(_) => schema,
        Value::Bool(_) => json!({"allOf": [schema]}),
        _ => return Err("a schema must be a JSON object".to_owned()),
    };
    rewrite(&mut root, !merges_objects);
    // This also replaces any options of the client's, which could turn refusals off.
    root["x-guidance"] = json!({"whitespace_pattern": " "});
    Ok(root)
}

pub fn named<'a>(schema: &'a Schema, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    (keywords.iter())
        .filter_map(|&keyword| schema.get(keyword)?.as_object())
        .flat_map(Map::values)
}

pub fn listed<'a>(schema: &'a Schema, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    (keywords.iter())
        .filter_map(|&keyword| schema.get(keyword))
        .flat_map(|value| match value {
            Value::Array(schemas) => schemas.as_slice(),
            schema => std::slice::from_ref(schema),
        })
}

/// Every text that fits the result fits the original.
fn rewrite(schema: &mut Value, close_objects: bool) {
    let keywords = match schema {
        Value::Object(keywords) => keywords,
        Value::Array(schemas) => {
            return (schemas.iter_mut()).for_each(|schema| rewrite(schema, close_objects));
        }
        _ => return,
    };
    let is_tuple = keywords.get("items").is_some_and(Value::is_array);
    keywords.retain(|keyword, value| match keyword.as_str() {
        // Under an older draft, llguidance would ignore the newer keywords.
        "$schema" | "$id" => false,
        // These ask for nothing, but llguidance would refuse or misread them.
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        "additionalItems" => is_tuple,
        _ => true,
    });
    if close_objects && lists_its_properties(keywords) {
        // Left open, a model invents properties.
        (keywords.entry("additionalProperties")).or_insert(false.into());
    }
    if let Some(Value::Array(options)) = keywords.get_mut("oneOf") {
        // llguidance must prove that the options are disjoint. It looks behind a `$ref` only if
        // there is a keyword beside it.
        for option in options.iter_mut().filter_map(Value::as_object_mut) {
            if option.contains_key("$ref") {
                option.entry("minLength").or_insert(0.into());
            }
        }
    }
    for (keyword, value) in keywords {
        let keyword = &keyword.as_str();
        if DEFINITIONS.contains(keyword) || PROPERTIES.contains(keyword) {
            let schemas = value.as_object_mut().into_iter().flat_map(Map::values_mut);
            schemas.for_each(|schema| rewrite(schema, close_objects));
        } else if PARTS.contains(keyword) || COMBINATIONS.contains(keyword) {
            rewrite(value, close_objects);
        }
    }
}

fn lists_its_properties(schema: &Schema) -> bool {
    let Some(Value::Object(properties)) = schema.get("properties") else {
        return false;
    };
    listed(schema, &["required"])
        .all(|name| (name.as_str()).is_some_and(|name| properties.contains_key(name)))
}
