//! Keeps a request working that TGI would answer.
//!
//! TGI ignores some fields that this server reads, so its clients may have anything in them. In its
//! dialect, a request that is refused for such a field is tried again without that field.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use text_generation_common::ApiDialect;

use crate::http::error::{ApiError, Detail};
use crate::telemetry::warn_once;

const IGNORED_BY_TGI: &[&str] = &[
    "function_call",
    "functions",
    "messages.function_call",
    "messages.reasoning",
    "messages.refusal",
    "min_p",
    "min_tokens",
    "reasoning",
    "reasoning_effort",
    "stop_token_ids",
    "thinking_token_budget",
    "top_k",
    "truncation",
];

/// Runs `prepare` on the body, and once more at most for each field that TGI ignores.
pub fn leniently<T>(
    route: &str,
    dialect: ApiDialect,
    json: &RawValue,
    prepare: impl Fn(&RawValue) -> Result<T, ApiError>,
) -> Result<T, ApiError> {
    let (mut json, mut fields) = (Cow::Borrowed(json), IGNORED_BY_TGI.to_vec());
    loop {
        let mut error = match prepare(&json) {
            Err(error) => error,
            prepared => return prepared,
        };
        let Some(Detail::Field { name, complaint }) = error.detail.as_deref() else {
            return Err(error);
        };
        let Some(index) = fields.iter().position(|field| is_within(name, field)) else {
            return Err(error);
        };
        if dialect == ApiDialect::OpenAi {
            // TGI has no message of its own about this field.
            error.message = format!("`{name}` {complaint}");
            return Err(error);
        }
        let field = fields.swap_remove(index);
        warn_once(format!(
            "{route} cannot use a request's `{field}`, and ignores such values; \
             with --api-dialect openai it refuses them and says why"
        ));
        json = Cow::Owned(without(&json, field).map_err(|_| error)?);
    }
}

/// Whether a path, such as `messages[2].function_call.name`, is `field` or lies inside it.
fn is_within(path: &str, field: &str) -> bool {
    let mut keys = path.split(['.', '[']).filter(|key| !key.ends_with(']'));
    field.split('.').all(|key| keys.next() == Some(key))
}

/// Removes a field of the body or, if it is written `list.field`, of every object in that list.
fn without(json: &RawValue, field: &str) -> serde_json::Result<Box<RawValue>> {
    let mut object: BTreeMap<String, Box<RawValue>> = serde_json::from_str(json.get())?;
    let (key, inner) = field.split_once('.').unwrap_or((field, ""));
    if let Some(list) = object.remove(key).filter(|_| !inner.is_empty()) {
        let items: Vec<&RawValue> = serde_json::from_str(list.get())?;
        let items = items.into_iter().map(|item| without(item, inner));
        let items: Vec<_> = items.collect::<Result<_, _>>()?;
        object.insert(key.to_owned(), to_raw_value(&items)?);
    }
    to_raw_value(&object)
}
