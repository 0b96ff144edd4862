//! Refuses a grammar that would cost llguidance too much, whose own limits come too late for some.

use std::collections::HashMap;

use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::schema::{PARTS, PROPERTIES, Schema, listed, named};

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

/// What costs is Unicode classes, and runs of parts that may be empty, which need one of these.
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

/// The longest lists of a schema.
#[derive(Default)]
struct Breadth {
    properties: usize,
    counts_properties: bool,
    one_of_options: usize,
    /// In all, because merged objects compare theirs.
    property_patterns: usize,
}

impl Breadth {
    fn note(&mut self, schema: &Schema) {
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

/// A walk through every subschema that applies.
pub struct Survey<'a> {
    root: &'a Value,
    /// By address, since a reference has many spellings. One that is still being measured counts as a leaf.
    targets: HashMap<*const Value, Extent>,
    /// Whether some object may have to fit two subschemas, or only one of two.
    pub merges_objects: bool,
    has_inner_id: bool,
    breadth: Breadth,
}

impl<'a> Survey<'a> {
    pub fn of(schema: &'a Value) -> Result<Self, String> {
        let mut survey = Self {
            root: schema,
            targets: HashMap::new(),
            merges_objects: false,
            has_inner_id: false,
            breadth: Breadth::default(),
        };
        survey.measure(schema, 0)?;
        survey.breadth.check()?;
        if survey.has_inner_id && !survey.targets.is_empty() {
            return Err("`$ref` cannot be used with an `$id` below the root".to_owned());
        }
        Ok(survey)
    }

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

        self.breadth.note(keywords);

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

    fn measure_target(&mut self, reference: &'a str, level: usize) -> Result<Extent, String> {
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
        if let Some(&extent) = self.targets.get(&address) {
            return Ok(extent);
        }
        self.targets.insert(address, Extent::LEAF);
        let extent = self.measure(target, level)?;
        self.targets.insert(address, extent);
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
