//! Sets of JSON types. They also tell a parser whether the raw text `12` is a number.

use serde_json::Value;

/// One type in each bit. The default is all of them.
#[derive(Clone, Copy, PartialEq)]
pub struct Types(u8);

impl Default for Types {
    fn default() -> Self {
        Self::ALL
    }
}

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// The numbers that are not integers.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self::INTEGER.or(Self::FRACTION);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    /// Reads the value of `type`.
    pub fn parse(value: &Value) -> Result<Self, String> {
        if let Value::Array(names) = value {
            let union = |types: Self, name| Ok(types.or(Self::parse(name)?));
            return names.iter().try_fold(Self::NONE, union);
        }
        match value.as_str() {
            Some("null") => Ok(Self::NULL),
            Some("boolean") => Ok(Self::BOOLEAN),
            Some("integer") => Ok(Self::INTEGER),
            Some("number") => Ok(Self::NUMBER),
            Some("string") => Ok(Self::STRING),
            Some("array") => Ok(Self::ARRAY),
            Some("object") => Ok(Self::OBJECT),
            _ => Err(format!("Invalid type: {:.100}", value.to_string())),
        }
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether the two have a type in common.
    pub fn has(self, other: Self) -> bool {
        self.and(other) != Self::NONE
    }

    pub fn has_string(self) -> bool {
        self.has(Self::STRING)
    }

    /// The type of a JSON text that is not a string. A string has none.
    pub fn of_literal(json: &str) -> Self {
        match json.bytes().next() {
            None | Some(b'"') => Self::NONE,
            Some(b'n') => Self::NULL,
            Some(b't' | b'f') => Self::BOOLEAN,
            Some(b'[') => Self::ARRAY,
            Some(b'{') => Self::OBJECT,
            _ if json.contains(['.', 'e', 'E']) => Self::FRACTION,
            _ => Self::INTEGER,
        }
    }
}
