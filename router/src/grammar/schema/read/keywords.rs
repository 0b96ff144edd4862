//! What each keyword adds to its subschema.

use serde_json::Value;

use super::{Keywords, Reader};
use crate::grammar::Types;
use crate::grammar::limits::{
    MAX_ONE_OF_OPTIONS, MAX_PROPERTIES, MAX_PROPERTY_PATTERNS, check_count, check_regex,
};
use crate::grammar::schema::formats;
use crate::grammar::schema::shape::Count;
use crate::grammar::schema::strings::Pattern;
use crate::grammar::schema::subschema::{Subschema, Union};

/// A class such as `\p{L}` is a list of hundreds of ranges.
const STEPS_PER_UNICODE_CLASS: usize = 1000;

impl<'a> Reader<'a> {
    /// A keyword for a type that the schema excludes has no effect, whatever its value.
    pub(super) fn keyword(
        &mut self,
        schema: &mut Subschema,
        keyword: &str,
        value: &'a Value,
        siblings: &Keywords,
    ) -> Result<(), String> {
        let malformed = |expected: &str| format!("`{keyword}` must be {expected}");
        let list = || value.as_array().ok_or_else(|| malformed("an array"));
        let map = || value.as_object().ok_or_else(|| malformed("an object"));
        let text = || value.as_str().ok_or_else(|| malformed("a string"));
        let count = || count(keyword, value).ok_or_else(|| malformed("an integer from 0 to 2^30"));
        let [is_number, is_string, is_array, is_object] =
            [Types::INTEGER, Types::STRING, Types::ARRAY, Types::OBJECT]
                .map(|types| schema.types.has(types));
        // Before draft 2020-12, `items` and `additionalItems` were `prefixItems` and `items`.
        let is_tuple = siblings.get("items").is_some_and(Value::is_array);
        match keyword {
            "$id" => {
                self.has_inner_id |= self.depth > 1 && text().is_ok_and(|id| !id.starts_with('#'))
            }
            "$ref" => schema.all_of.push(self.reference(text()?)?),
            "allOf" => schema.all_of.extend(self.list(list()?)?),
            "anyOf" | "oneOf" => {
                let is_exclusive = keyword == "oneOf";
                if is_exclusive {
                    check_count(list()?.len(), MAX_ONE_OF_OPTIONS, "options in a `oneOf`")?;
                }
                schema.unions.push(Union {
                    options: self.list(list()?)?,
                    is_exclusive,
                });
            }
            "const" => schema
                .all_of
                .push(self.constants(std::slice::from_ref(value))),
            "enum" => schema.all_of.push(self.constants(list()?)),

            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf"
                if is_number =>
            {
                schema.numbers.read(keyword, value, siblings)?;
            }

            "minLength" | "maxLength" if is_string => {
                schema.strings.length = schema.strings.length.and(count()?);
            }
            "pattern" if is_string => schema.strings.patterns.push(self.pattern(text()?)?),
            "format" if is_string => schema.strings.patterns.extend(formats::pattern(text()?)),

            "prefixItems" if is_array && !is_tuple => schema.prefix_items = self.list(list()?)?,
            "items" if is_array && is_tuple => schema.prefix_items = self.list(list()?)?,
            "items" if is_array => schema.items = Some(self.subschema(value)?),
            "additionalItems" if is_array && is_tuple => {
                schema.items = Some(self.subschema(value)?)
            }
            "minItems" | "maxItems" if is_array => {
                schema.num_items = schema.num_items.and(count()?)
            }

            "properties" if is_object => {
                check_count(map()?.len(), MAX_PROPERTIES, "properties in one object")?;
                for (name, value) in map()? {
                    schema
                        .properties
                        .insert(name.clone(), self.subschema(value)?);
                }
            }
            "patternProperties" if is_object => {
                self.num_patterns += map()?.len();
                check_count(
                    self.num_patterns,
                    MAX_PROPERTY_PATTERNS,
                    "`patternProperties`",
                )?;
                let entry = |(regex, value): (&String, _)| {
                    Ok((self.pattern(regex)?, self.subschema(value)?))
                };
                schema.patterns = map()?.iter().map(entry).collect::<Result<_, String>>()?;
            }
            "additionalProperties" if is_object => schema.additional = Some(self.subschema(value)?),
            "required" if is_object => {
                check_count(list()?.len(), MAX_PROPERTIES, "properties in one object")?;
                let names = list()?.iter().map(|name| name.as_str().map(str::to_owned));
                schema.required = (names.collect::<Option<_>>())
                    .ok_or_else(|| malformed("an array of strings"))?;
            }
            "minProperties" | "maxProperties" if is_object => {
                schema.num_properties = schema.num_properties.and(count()?);
            }

            // These two values constrain nothing.
            "uniqueItems" if value == false => {}
            "propertyNames" if *value == serde_json::json!({"type": "string"}) => {}
            "not"
            | "if"
            | "then"
            | "else"
            | "contains"
            | "minContains"
            | "maxContains"
            | "uniqueItems"
            | "propertyNames"
            | "dependencies"
            | "dependentRequired"
            | "dependentSchemas"
            | "unevaluatedItems"
            | "unevaluatedProperties"
            | "$dynamicRef"
            | "$dynamicAnchor"
            | "$recursiveRef"
            | "$recursiveAnchor" => {
                return Err(format!(
                    "the keyword `{keyword}` cannot be enforced; remove it"
                ));
            }
            _ => {}
        }
        Ok(())
    }

    fn pattern(&mut self, pattern: &str) -> Result<Pattern, String> {
        check_regex(pattern)?;
        let num_classes = pattern.matches("\\p").chain(pattern.matches("\\P")).count();
        self.budget
            .spend(pattern.len() + num_classes * STEPS_PER_UNICODE_CLASS)?;
        Pattern::parse(pattern)
    }
}

/// Reads a keyword such as `minItems` or `maxLength`. Lark's repetitions count in 31 bits, and no
/// output is long enough to break a larger maximum.
fn count(keyword: &str, value: &Value) -> Option<Count> {
    let count = (value.as_f64()).filter(|count| *count >= 0.0 && count.fract() == 0.0)?;
    let count = Some(count as usize).filter(|&count| count <= 1 << 30);
    match keyword.starts_with("min") {
        true => count.map(|min| Count { min, max: None }),
        false => Some(Count::at_most(count)),
    }
}
