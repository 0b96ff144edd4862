//! The JSON types that a schema admits. They tell a parser whether the raw text `12` is a number.

use serde_json::Value;

use super::Schema;

const NAMES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];

/// Bit i stands for `NAMES[i]`. An integer counts as a number.
#[derive(Clone, Copy, Default)]
pub struct Types(u8);

impl Types {
    fn named(name: &str) -> Self {
        let name = if name == "integer" { "number" } else { name };
        Self((NAMES.iter().position(|&each| each == name)).map_or(0, |index| 1 << index))
    }

    pub fn has_string(self) -> bool {
        self.0 & 1 != 0
    }

    pub fn is_only_string(self) -> bool {
        self.0 == 1
    }

    /// Whether `value` is not a string, and is of one of these types.
    pub fn has_non_string(self, value: &Value) -> bool {
        let name = match value {
            Value::String(_) => return false,
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        self.0 & Self::named(name).0 != 0
    }
}

impl Schema {
    /// Follows `$ref`, unions, `enum` and `const`.
    pub fn types(&self) -> Types {
        let names = super::keywords::listed(self.0.as_object().unwrap(), &["type"]);
        Types(names.fold(0, |all, name| {
            all | Types::named(name.as_str().unwrap_or_default()).0
        }))
    }
}
