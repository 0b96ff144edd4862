//! Checks every reachable keyword of a schema, and resolves its references.

mod keywords;

use std::collections::{BTreeSet, HashMap};

use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::shape::{Constant, Count};
use super::subschema::{Document, Id, Subschema, Union};
use crate::grammar::Types;
use crate::grammar::fallback::Mode;
use crate::grammar::limits::{Budget, check_depth};

type Keywords = Map<String, Value>;

/// `types` narrows the schema.
pub fn read(
    schema: &Value,
    types: Types,
    mode: Mode,
    budget: &mut Budget,
) -> Result<Document, String> {
    let mut reader = Reader {
        root: schema,
        mode,
        budget,
        subschemas: Vec::new(),
        ids: HashMap::new(),
        depth: 0,
        num_patterns: 0,
        has_reference: false,
        has_inner_id: false,
        merges_objects: false,
    };
    let all_of = vec![reader.subschema(schema)?];
    if reader.has_reference && reader.has_inner_id {
        let error = "`$ref` cannot be used with an `$id` below the root".to_owned();
        mode.tolerate::<()>(Err(error), "an `$id` below the root")?;
    }
    Ok(Document {
        root: reader.add(Subschema {
            types,
            all_of,
            ..Subschema::default()
        }),
        subschemas: reader.subschemas,
        merges_objects: reader.merges_objects,
    })
}

struct Reader<'a> {
    root: &'a Value,
    mode: Mode,
    budget: &'a mut Budget,
    subschemas: Vec<Subschema>,
    /// Keyed by address, because a reference can be spelled in many ways.
    ids: HashMap<*const Value, Id>,
    depth: usize,
    num_patterns: usize,
    has_reference: bool,
    has_inner_id: bool,
    merges_objects: bool,
}

impl<'a> Reader<'a> {
    fn add(&mut self, subschema: Subschema) -> Id {
        self.subschemas.push(subschema);
        self.subschemas.len() - 1
    }

    fn subschema(&mut self, schema: &'a Value) -> Result<Id, String> {
        if let Some(&id) = self.ids.get(&std::ptr::from_ref(schema)) {
            return Ok(id);
        }
        let id = self.add(Subschema::default());
        let depth = check_depth(self.depth);
        if self
            .mode
            .tolerate(depth, "a subschema nested too deeply")?
            .is_none()
        {
            return Ok(id);
        }
        self.ids.insert(schema, id);
        match schema {
            Value::Bool(true) => {}
            Value::Bool(false) => self.subschemas[id].types = Types::NONE,
            Value::Object(keywords) => {
                self.depth += 1;
                self.subschemas[id] = self.keywords(keywords)?;
                self.depth -= 1;
            }
            _ => {
                let error = "a schema must be a JSON object".to_owned();
                (self.mode).tolerate::<()>(Err(error), "a schema that is not a JSON object")?;
            }
        }
        Ok(id)
    }

    fn keywords(&mut self, keywords: &'a Keywords) -> Result<Subschema, String> {
        self.merges_objects |= merges_objects(keywords);
        let types = keywords.get("type").map_or(Ok(Types::ALL), Types::parse);
        let mut schema = Subschema {
            types: (self.mode.tolerate(types, "an unknown `type`")?).unwrap_or_default(),
            ..Subschema::default()
        };
        let mut dropped = Vec::new();
        for (keyword, value) in keywords {
            // Only the names that JSON Schema defines can fail, so this logs no text of a client's.
            if let Err(error) = self.keyword(&mut schema, keyword, value, keywords) {
                let what = format!("a `{keyword}` that is unsupported, malformed or too large");
                (self.mode).tolerate::<()>(Err(error), &what)?;
                dropped.push(keyword.as_str());
            }
        }
        for keyword in dropped {
            match keyword {
                // These decide what `items` and `additionalProperties` apply to.
                "prefixItems" => schema.items = None,
                "properties" | "patternProperties" => {
                    (schema.additional, schema.is_incomplete) = (None, true);
                }
                "$ref" | "$dynamicRef" | "$recursiveRef" | "allOf" | "anyOf" | "oneOf" | "then"
                | "else" | "dependencies" | "dependentSchemas" => schema.is_incomplete = true,
                _ => {}
            }
        }
        Ok(schema)
    }

    fn list(&mut self, schemas: &'a [Value]) -> Result<Vec<Id>, String> {
        schemas
            .iter()
            .map(|schema| self.subschema(schema))
            .collect()
    }

    fn reference(&mut self, reference: &str) -> Result<Id, String> {
        self.has_reference = true;
        let target = (reference.strip_prefix('#'))
            .and_then(|pointer| percent_decode_str(pointer).decode_utf8().ok())
            .and_then(|pointer| self.root.pointer(&pointer))
            .ok_or_else(|| {
                format!(
                    "`$ref` {reference:.100} does not point into the schema; \
                     put its target under `$defs`, and refer to `#/$defs/name`"
                )
            })?;
        self.subschema(target)
    }

    /// Adds a subschema that only these values fit.
    fn constants(&mut self, values: &[Value]) -> Id {
        let scalars: BTreeSet<_> = values.iter().filter_map(Constant::of).collect();
        let mut options = vec![self.add(Subschema {
            constants: Some(scalars),
            ..Subschema::default()
        })];
        for value in values {
            let mut option = Subschema::default();
            let mut only = |value| self.constants(std::slice::from_ref(value));
            match value {
                Value::Array(items) => {
                    option.types = Types::ARRAY;
                    option.prefix_items = items.iter().map(only).collect();
                    option.num_items = Count::exactly(items.len());
                }
                Value::Object(fields) => {
                    option.types = Types::OBJECT;
                    option.properties = (fields.iter())
                        .map(|(name, value)| (name.clone(), only(value)))
                        .collect();
                    option.required = fields.keys().cloned().collect();
                    option.additional = Some(self.add(Subschema {
                        types: Types::NONE,
                        ..Subschema::default()
                    }));
                }
                _ => continue,
            }
            options.push(self.add(option));
        }
        if let [scalars] = options[..] {
            return scalars;
        }
        self.add(Subschema {
            unions: vec![Union {
                options,
                is_exclusive: false,
            }],
            ..Subschema::default()
        })
    }
}

fn merges_objects(keywords: &Keywords) -> bool {
    let has = |names: &[&str]| names.iter().any(|&name| keywords.contains_key(name));
    let parts = [
        "properties",
        "patternProperties",
        "additionalProperties",
        "required",
        "items",
        "prefixItems",
    ];
    let all_of = keywords.get("allOf").and_then(Value::as_array);
    let others = [has(&parts), has(&["$ref"]), has(&["anyOf"])].map(usize::from);
    all_of.map_or(0, Vec::len) + others.iter().sum::<usize>() > 1
        || has(&["oneOf", "minProperties"])
}
