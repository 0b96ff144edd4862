//! Refuses grammars that are too costly to compile. llguidance has limits of its own, but checks
//! some of them only after it has done the work.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::keywords::{PARTS, PROPERTIES, Schema, listed, named};

/// Subschemas inside one another, counted through `$ref`.
const MAX_DEPTH: usize = 64;
/// Subschemas, once every `$ref`, `allOf` and `anyOf` is multiplied out.
const MAX_EXPANDED_SIZE: u64 = 200_000;
// llguidance's work grows with the square of each of these, or faster.
const MAX_PROPERTIES: usize = 1024;
const MAX_COUNTED_PROPERTIES: usize = 64;
const MAX_ONE_OF_OPTIONS: usize = 1024;
const MAX_PROPERTY_PATTERNS: usize = 64;
const MAX_REGEX_OPERATORS: usize = 512;

/// Unicode classes and runs of optional parts make a regex costly, so this counts their operators.
pub fn check_regex(regex: &str) -> Result<(), String> {
    let operators = ["?", "*", "{", "(", "\\p", "\\P"];
    match operators
        .iter()
        .flat_map(|text| regex.matches(text))
        .count()
    {
        ..=MAX_REGEX_OPERATORS => Ok(()),
        count => Err(format!(
            "a regular expression has {count} groups, repetitions and Unicode classes; \
             the limit is {MAX_REGEX_OPERATORS}"
        )),
    }
}

/// An upper estimate of what llguidance builds, which can be exponential in the schema's text.
#[derive(Clone, Copy, Default)]
struct Expansion {
    size: u64,
    /// The most alternatives at any one place.
    width: u64,
    depth: usize,
}

impl Expansion {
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

    /// An intersection copies each side into every alternative of the other.
    fn and(self, other: Self) -> Self {
        let copies = |of: Self, into: Self| of.size.saturating_mul(into.width);
        Self {
            size: copies(self, other).saturating_add(copies(other, self)),
            width: self.width.saturating_mul(other.width),
            depth: self.depth.max(other.depth),
        }
    }
}

/// The largest number of entries that each costly keyword has anywhere in a schema.
#[derive(Default)]
struct KeywordCounts {
    properties: usize,
    counts_properties: bool,
    one_of_options: usize,
    /// This one is a total, because llguidance compares the patterns of objects that it merges.
    property_patterns: usize,
}

impl KeywordCounts {
    fn add(&mut self, schema: &Schema) {
        self.properties = (self.properties)
            .max(named(schema, &["properties"]).count())
            .max(listed(schema, &["required"]).count());
        self.counts_properties |=
            schema.contains_key("minProperties") || schema.contains_key("maxProperties");
        self.one_of_options = self.one_of_options.max(listed(schema, &["oneOf"]).count());
        self.property_patterns += named(schema, &["patternProperties"]).count();
    }

    fn check(&self) -> Result<(), String> {
        let counted = self.properties * usize::from(self.counts_properties);
        for (count, max, what) in [
            (self.properties, MAX_PROPERTIES, "properties in one object"),
            (
                counted,
                MAX_COUNTED_PROPERTIES,
                "properties in one object, and a bound on their number",
            ),
            (
                self.one_of_options,
                MAX_ONE_OF_OPTIONS,
                "options in a `oneOf`",
            ),
            (
                self.property_patterns,
                MAX_PROPERTY_PATTERNS,
                "`patternProperties`",
            ),
        ] {
            if count > max {
                return Err(format!("the schema has {count} {what}; the limit is {max}"));
            }
        }
        Ok(())
    }
}

/// The result of a walk through every reachable subschema, which checks the limits above.
pub struct SchemaAnalysis<'a> {
    root: &'a Value,
    /// The `$ref` targets, keyed by address because a reference can be spelled in many ways. A
    /// target that is still being measured counts as a leaf, which ends recursion.
    targets: HashMap<*const Value, Expansion>,
    /// Whether some object may have to fit two subschemas, or only one of two.
    pub merges_objects: bool,
    has_inner_id: bool,
    counts: KeywordCounts,
}

impl<'a> SchemaAnalysis<'a> {
    pub fn of(schema: &'a Value) -> Result<Self, String> {
        let mut analysis = Self {
            root: schema,
            targets: HashMap::new(),
            merges_objects: false,
            has_inner_id: false,
            counts: KeywordCounts::default(),
        };
        analysis.measure(schema, 0)?;
        analysis.counts.check()?;
        if analysis.has_inner_id && !analysis.targets.is_empty() {
            return Err("`$ref` cannot be used with an `$id` below the root".to_owned());
        }
        Ok(analysis)
    }

    fn measure(&mut self, schema: &'a Value, level: usize) -> Result<Expansion, String> {
        let too_deep = || format!("the schema is nested more than {MAX_DEPTH} levels deep");
        if level > MAX_DEPTH {
            return Err(too_deep());
        }
        let Value::Object(keywords) = schema else {
            return Ok(Expansion::LEAF);
        };
        let id = keywords.get("$id").and_then(Value::as_str);
        self.has_inner_id |=
            !std::ptr::eq(schema, self.root) && id.is_some_and(|id| !id.starts_with('#'));

        self.counts.add(keywords);

        let mut own = Expansion::LEAF;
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
        let mut expansion = conditions.into_iter().reduce(Expansion::and).unwrap_or(own);
        expansion.depth += 1;
        if level + expansion.depth > MAX_DEPTH {
            Err(too_deep())
        } else if expansion.size > MAX_EXPANDED_SIZE {
            Err(format!(
                "the schema expands to more than {MAX_EXPANDED_SIZE} subschemas"
            ))
        } else {
            Ok(expansion)
        }
    }

    /// Measures the subschemas that constrain the value itself, rather than its items or fields.
    fn measure_conditions(
        &mut self,
        keywords: &'a Schema,
        level: usize,
    ) -> Result<Vec<Expansion>, String> {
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
                    let mut any = Expansion::default();
                    for option in options {
                        any = any.or(self.measure(option, level)?);
                    }
                    conditions.push(any);
                }
                ("enum", Value::Array(values)) => {
                    let options = values.iter().map(literal);
                    conditions.push(options.fold(Expansion::default(), Expansion::or));
                }
                ("pattern", Value::String(regex)) => check_regex(regex)?,
                ("patternProperties", Value::Object(by_regex)) => {
                    by_regex.keys().try_for_each(|regex| check_regex(regex))?;
                }
                ("const", value) => conditions.push(literal(value)),
                _ => {}
            }
        }
        Ok(conditions)
    }

    fn measure_target(&mut self, reference: &'a str, level: usize) -> Result<Expansion, String> {
        let target = (reference.strip_prefix('#'))
            .and_then(|pointer| percent_decode_str(pointer).decode_utf8().ok())
            .and_then(|pointer| self.root.pointer(&pointer))
            .ok_or_else(|| {
                format!(
                    "`$ref` {reference:.100} does not point into the schema; \
                     put its target under `$defs`, and refer to `#/$defs/name`"
                )
            })?;
        let address = std::ptr::from_ref(target);
        if let Some(&expansion) = self.targets.get(&address) {
            return Ok(expansion);
        }
        self.targets.insert(address, Expansion::LEAF);
        let expansion = self.measure(target, level)?;
        self.targets.insert(address, expansion);
        Ok(expansion)
    }
}

fn literal(value: &Value) -> Expansion {
    let whole = |whole: Expansion, part| whole.containing(literal(part));
    match value {
        Value::Array(items) => items.iter().fold(Expansion::LEAF, whole),
        Value::Object(fields) => fields.values().fold(Expansion::LEAF, whole),
        _ => Expansion::LEAF,
    }
}
