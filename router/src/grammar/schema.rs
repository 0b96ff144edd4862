//! Rewrites a client's JSON Schema for llguidance, which refuses keywords that it does not support.

use serde_json::{Map, Value, json};

use super::complexity::SchemaAnalysis;
use super::keywords::{COMBINATIONS, DEFINITIONS, PARTS, PROPERTIES, listed};

/// Refuses a schema that is too complex, and returns the one to compile.
pub fn prepare_schema(schema: Value) -> Result<Value, String> {
    let merges_objects = SchemaAnalysis::of(&schema)?.merges_objects;
    let mut root = match schema {
        Value::Object(_) => schema,
        Value::Bool(_) => json!({"allOf": [schema]}),
        _ => return Err("a schema must be a JSON object".to_owned()),
    };
    rewrite(&mut root, !merges_objects);
    // This also overwrites the client's own `x-guidance`, which could turn llguidance's checks off.
    root["x-guidance"] = json!({"whitespace_pattern": " "});
    Ok(root)
}

/// The rewrite only narrows: JSON that is valid under the result is valid under the original.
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
        // These values constrain nothing, but llguidance would refuse or misread them.
        "uniqueItems" => *value != false,
        "propertyNames" => *value != json!({"type": "string"}),
        "additionalItems" => is_tuple,
        _ => true,
    });
    if close_objects && lists_its_properties(keywords) {
        // A model invents properties if the schema allows additional ones.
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

fn lists_its_properties(schema: &Map<String, Value>) -> bool {
    let Some(Value::Object(properties)) = schema.get("properties") else {
        return false;
    };
    listed(schema, &["required"])
        .all(|name| (name.as_str()).is_some_and(|name| properties.contains_key(name)))
}

#[derive(Clone)]
pub struct Schema(pub(super) Value);

impl Schema {
    pub fn of_arguments(parameters: Value, is_strict: bool) -> Result<Self, String> {
        let mut schema = match prepare_schema(parameters) {
            Err(_) if !is_strict => json!({}),
            schema => schema?,
        };
        schema["type"] = "object".into();
        Ok(Self(schema))
    }

    fn part(&self, part: &Value) -> Self {
        Self(
            json!({"allOf": [part], "$defs": self.0.get("$defs").unwrap_or(&json!({})), "type": part.get("type").unwrap_or(&json!(["string", "number", "boolean", "null", "array", "object"])), "x-guidance": {"whitespace_pattern": " "}}),
        )
    }

    pub fn properties(&self) -> Vec<(String, Self, bool)> {
        let is_required = |name: &str| {
            self.0["required"]
                .as_array()
                .is_some_and(|names| names.contains(&name.into()))
        };
        (self.0["properties"].as_object().into_iter().flatten())
            .map(|(name, part)| (name.clone(), self.part(part), is_required(name)))
            .collect()
    }

    pub fn other_properties(&self) -> Option<Self> {
        let other = self
            .0
            .get("additionalProperties")
            .unwrap_or(&Value::Bool(true));
        (other != false).then(|| self.part(other))
    }

    pub fn raw_strings(&self) -> Option<String> {
        (self.0["type"] == "string" || self.0["type"].is_array()).then(|| "/(?s:.*)/".to_owned())
    }

    pub fn without_strings(&self) -> Option<Self> {
        (self.0["type"] != "string").then(|| self.clone())
    }
}
