//! Readies a client's JSON Schema for llguidance, which refuses the keywords that it lacks.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value, json};

/// Subschemas inside one another, counted through `$ref`.
const MAX_DEPTH: usize = 64;
/// Subschemas, once every `$ref`, `allOf` and `anyOf` is multiplied out.
const MAX_EXPANDED_SIZE: u64 = 200_000;

/// Keywords whose value maps names to schemas.
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
const PROPERTIES: [&str; 2] = ["properties", "patternProperties"];
/// Keywords whose value is a schema or a list of schemas, for the parts of a value.
const PARTS: [&str; 4] = [
    "additionalProperties",
    "items",
    "prefixItems",
    "additionalItems",
];
/// Keywords whose value is a list of schemas for the value itself.
const COMBINATIONS: [&str; 3] = ["allOf", "anyOf", "oneOf"];

type Schema = Map<String, Value>;

pub fn prepare(schema: &Value) -> Result<Value, String> {
    let mut root = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(_) => json!({"allOf": [schema]}),
        _ => return Err("a schema must be a JSON object".to_owned()),
    };
    let mut survey = Survey {
        root: schema,
        targets: HashMap::new(),
        merges_objects: false,
        has_inner_id: false,
    };
    survey.measure(schema, 0)?;
    if survey.has_inner_id && !survey.targets.is_empty() {
        return Err("`$ref` cannot be used with an `$id` below the root".to_owned());
    }
    rewrite(&mut root, !survey.merges_objects);
    // This also replaces any options of the client's, which could turn refusals off.
    root["x-guidance"] = json!({"whitespace_pattern": " "});
    Ok(root)
}

/// An upper estimate of what llguidance builds, which can be exponential in the schema's text.
#[derive(Clone, Copy, Default)]
struct Extent {
    size: u64,
    /// The most alternatives at any one place.
    width: u64,
    depth: usize,
}

impl Extent {
    const LEAF: Self = Self {
        size: 1,
        width: 1,
        depth: 0,
    };

    fn containing(self, part: Self) -> Self {
        Self {
            size: self.size.saturating_add(part.size),
            width: self.width.max(part.width),
            depth: self.depth.max(part.depth),
        }
    }

    fn or(self, other: Self) -> Self {
        Self {
            width: self.width.saturating_add(other.width),
            ..self.containing(other)
        }
    }

    /// Each side is copied into every alternative of the other.
    fn and(self, other: Self) -> Self {
        let copies = |of: Self, into: Self| of.size.saturating_mul(into.width);
        Self {
            size: copies(self, other).saturating_add(copies(other, self)),
            width: self.width.saturating_mul(other.width),
            depth: self.depth.max(other.depth),
        }
    }
}

/// A walk through every subschema that applies.
struct Survey<'a> {
    root: &'a Value,
    /// By reference. One that is still being measured counts as a leaf.
    targets: HashMap<&'a str, Extent>,
    /// Whether some object may have to fit two subschemas, or only one of two.
    merges_objects: bool,
    has_inner_id: bool,
}

impl<'a> Survey<'a> {
    fn measure(&mut self, schema: &'a Value, level: usize) -> Result<Extent, String> {
        let too_deep = || format!("the schema is nested more than {MAX_DEPTH} levels deep");
        if level > MAX_DEPTH {
            return Err(too_deep());
        }
        let Value::Object(keywords) = schema else {
            return Ok(Extent::LEAF);
        };
        let id = keywords.get("$id").and_then(Value::as_str);
        self.has_inner_id |=
            !std::ptr::eq(schema, self.root) && id.is_some_and(|id| !id.starts_with('#'));

        let mut own = Extent::LEAF;
        for part in named(keywords, &PROPERTIES).chain(listed(keywords, &PARTS)) {
            own = own.containing(self.measure(part, level + 1)?);
        }
        let mut conditions = self.measure_conditions(keywords, level + 1)?;
        let describes_object = own.size > 1 || keywords.contains_key("required");
        self.merges_objects |= conditions.len() + usize::from(describes_object) > 1
            || keywords.contains_key("oneOf")
            || keywords.contains_key("minProperties");
        if describes_object || keywords.contains_key("type") {
            conditions.push(own);
        }
        let mut extent = conditions.into_iter().reduce(Extent::and).unwrap_or(own);
        extent.depth += 1;
        if level + extent.depth > MAX_DEPTH {
            Err(too_deep())
        } else if extent.size > MAX_EXPANDED_SIZE {
            Err(format!(
                "the schema expands to more than {MAX_EXPANDED_SIZE} subschemas"
            ))
        } else {
            Ok(extent)
        }
    }

    /// The subschemas that the value itself must fit.
    fn measure_conditions(
        &mut self,
        keywords: &'a Schema,
        level: usize,
    ) -> Result<Vec<Extent>, String> {
        let mut conditions = Vec::new();
        for (keyword, value) in keywords {
            match (keyword.as_str(), value) {
                ("$ref", Value::String(reference)) => {
                    conditions.push(self.measure_target(reference, level)?);
                }
                ("allOf", Value::Array(schemas)) => {
                    for schema in schemas {
                        conditions.push(self.measure(schema, level)?);
                    }
                }
                ("anyOf" | "oneOf", Value::Array(options)) => {
                    let mut any = Extent::default();
                    for option in options {
                        any = any.or(self.measure(option, level)?);
                    }
                    conditions.push(any);
                }
                ("enum", Value::Array(values)) => {
                    let options = values.iter().map(literal);
                    conditions.push(options.fold(Extent::default(), Extent::or));
                }
                ("const", value) => conditions.push(literal(value)),
                _ => {}
            }
        }
        Ok(conditions)
    }

    fn measure_target(&mut self, reference: &'a str, level: usize) -> Result<Extent, String> {
        if let Some(&extent) = self.targets.get(reference) {
            return Ok(extent);
        }
        let target = (reference.strip_prefix('#'))
            .and_then(|pointer| percent_decode_str(pointer).decode_utf8().ok())
            .and_then(|pointer| self.root.pointer(&pointer))
            .ok_or_else(|| {
                format!(
                    "`$ref` {reference:.100} does not point into the schema; \
                     put its target under `$defs`, and refer to `#/$defs/name`"
                )
            })?;
        self.targets.insert(reference, Extent::LEAF);
        let extent = self.measure(target, level)?;
        self.targets.insert(reference, extent);
        Ok(extent)
    }
}

fn literal(value: &Value) -> Extent {
    let whole = |whole: Extent, part| whole.containing(literal(part));
    match value {
        Value::Array(items) => items.iter().fold(Extent::LEAF, whole),
        Value::Object(fields) => fields.values().fold(Extent::LEAF, whole),
        _ => Extent::LEAF,
    }
}

fn named<'a>(schema: &'a Schema, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
    (keywords.iter())
        .filter_map(|&keyword| schema.get(keyword)?.as_object())
        .flat_map(Map::values)
}

fn listed<'a>(schema: &'a Schema, keywords: &'a [&str]) -> impl Iterator<Item = &'a Value> {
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
