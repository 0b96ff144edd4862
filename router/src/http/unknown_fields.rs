//! Tells the operator about request fields that the server does not know.
//!
//! Clients add fields all the time, so refusing them would break those clients. But a field that
//! is ignored in silence can make an answer differ from what its sender expects.

use std::collections::BTreeMap;

use serde::de::{self, DeserializeOwned, Deserializer, Visitor};
use serde_json::value::RawValue;

use crate::telemetry::Warnings;

const MAX_NAME_CHARACTERS: usize = 64;

static UNKNOWN_FIELDS: Warnings = Warnings::of("unknown fields");

/// Logs each field of the object `json` that none of the lists in `known` has, once for a route.
/// A null counts as absent. The lists are [`fields_of`] the request's types, and the route's fields
/// that cannot change an answer. If they have a path such as `text.format`, the other fields of
/// `text`, or of each object in it, are logged too.
pub fn log_unknown_fields(route: &str, json: &RawValue, known: &[&[&str]]) {
    log_fields_under("", route, json, &known.concat());
}

fn log_fields_under(prefix: &str, route: &str, json: &RawValue, known: &[&str]) {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json.get()).unwrap_or_default();
    for (name, value) in fields.into_iter().filter(|(_, of)| of.get() != "null") {
        let (path, inner) = (format!("{prefix}{name}"), format!("{prefix}{name}."));
        if known.iter().any(|field| field.starts_with(&inner)) {
            for object in serde_json::from_str(value.get()).unwrap_or(vec![value]) {
                log_fields_under(&inner, route, object, known);
            }
        } else if !known.contains(&path.as_str()) {
            log_once(route, "the field", &path);
        }
    }
}

/// Logs that a route ignores something, such as "the field" or "the tool type" with this name.
pub fn log_once(route: &str, kind: &str, name: &str) {
    let name: String = name.chars().take(MAX_NAME_CHARACTERS).collect();
    UNKNOWN_FIELDS.log_once(format!(
        "{route} does not know {kind} {name:?}, and ignores it in every request"
    ));
}

/// The JSON names of a struct's fields, with their aliases. The struct must derive `Deserialize`,
/// and must have no flattened field.
pub fn fields_of<T: DeserializeOwned>() -> &'static [&'static str] {
    let mut fields = None;
    T::deserialize(FieldNames(&mut fields)).ok();
    fields.expect("a derived struct names its fields")
}

/// A deserializer that has no data, and only notes the fields that it is asked for.
struct FieldNames<'a>(&'a mut Option<&'static [&'static str]>);

impl<'de> Deserializer<'de> for FieldNames<'_> {
    type Error = de::value::Error;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(de::Error::custom("there is no data"))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = Some(fields);
        self.deserialize_any(visitor)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}
