//! A schema without references, intersections or nested unions.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use serde_json::Value;

use super::numbers::{Numbers, decimal};
use super::strings::{Pattern, Strings};
use crate::grammar::Types;

/// An index into [`Graph::nodes`].
pub type Node = usize;
pub const ANY: Node = 0;
/// The schema `false`, which forbids a key or an item.
pub const NOTHING: Node = 1;

/// A value fits a node if it has one of the node's shapes. A recursive schema has cycles.
pub struct Graph {
    pub nodes: Vec<Vec<Shape>>,
}

impl Graph {
    pub fn new() -> Self {
        let any = vec![
            Shape::Constants([Constant::Null, Constant::Bool(false), Constant::Bool(true)].into()),
            Shape::Number(Numbers::default()),
            Shape::String(Strings::default()),
            Shape::Array(Array::default()),
            Shape::Object(Object::default()),
        ];
        Self {
            nodes: vec![any, Vec::new()],
        }
    }

    /// Whether any value fits, once the graph is pruned.
    pub fn allows(&self, node: Node) -> bool {
        !self.nodes[node].is_empty()
    }
}

#[derive(Clone)]
pub enum Shape {
    Constants(BTreeSet<Constant>),
    Number(Numbers),
    String(Strings),
    Array(Array),
    Object(Object),
}

impl Shape {
    pub fn types(&self) -> Types {
        match self {
            Self::Constants(values) => values
                .iter()
                .map(Constant::types)
                .fold(Types::NONE, Types::or),
            Self::Number(numbers) if numbers.is_integer => Types::INTEGER,
            Self::Number(_) => Types::NUMBER,
            Self::String(_) => Types::STRING,
            Self::Array(_) => Types::ARRAY,
            Self::Object(_) => Types::OBJECT,
        }
    }
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Constant {
    Null,
    Bool(bool),
    /// In decimal, with no exponent and no trailing zeros after a point.
    Number(String),
    String(String),
}

impl Constant {
    /// Returns `None` for an array or an object.
    pub fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Null => Some(Self::Null),
            Value::Bool(value) => Some(Self::Bool(*value)),
            Value::Number(number) => Some(Self::Number(decimal(number))),
            Value::String(text) => Some(Self::String(text.clone())),
            Value::Array(_) | Value::Object(_) => None,
        }
    }

    pub fn types(&self) -> Types {
        match self {
            Self::Null => Types::NULL,
            Self::Bool(_) => Types::BOOLEAN,
            Self::Number(text) if text.contains('.') => Types::FRACTION,
            Self::Number(_) => Types::INTEGER,
            Self::String(_) => Types::STRING,
        }
    }

    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::String(text) => Some(text),
            _ => None,
        }
    }
}

/// Inclusive bounds on a number of characters, items or properties.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Count {
    pub min: usize,
    pub max: Option<usize>,
}

impl Count {
    pub fn exactly(count: usize) -> Self {
        Self {
            min: count,
            max: Some(count),
        }
    }

    pub fn at_most(max: Option<usize>) -> Self {
        Self { min: 0, max }
    }

    pub fn and(self, other: Self) -> Self {
        Self {
            min: self.min.max(other.min),
            max: self.max.into_iter().chain(other.max).min(),
        }
    }

    pub fn is_empty(self) -> bool {
        self.max.is_some_and(|max| max < self.min)
    }

    /// The bounds on what remains after the first `count`.
    pub fn after(self, count: usize) -> Self {
        Self {
            min: self.min.saturating_sub(count),
            max: self.max.map(|max| max.saturating_sub(count)),
        }
    }
}

/// The default is any array.
#[derive(Clone, Default)]
pub struct Array {
    pub prefix_items: Vec<Node>,
    pub items: Node,
    pub count: Count,
}

/// The default is any object.
#[derive(Clone, Default)]
pub struct Object {
    pub properties: IndexMap<String, Property>,
    /// For keys that are not listed. No key matches two of the patterns.
    pub patterns: Vec<(Pattern, Node)>,
    /// For keys that are not listed and match no pattern.
    pub additional: Node,
    pub count: Count,
}

#[derive(Clone, Copy)]
pub struct Property {
    pub value: Node,
    pub is_required: bool,
}

impl Object {
    pub fn requires(&self, name: &str) -> bool {
        (self.properties.get(name)).is_some_and(|property| property.is_required)
    }

    pub fn other_values(&self) -> impl Iterator<Item = Node> {
        (self.patterns.iter().map(|&(_, value)| value)).chain([self.additional])
    }

    /// A value under this key fits one of these nodes.
    pub fn values_of(&self, name: &str) -> impl Iterator<Item = Node> {
        let listed = self.properties.get(name).map(|property| property.value);
        let others = listed.is_none().then(|| self.other_values());
        listed.into_iter().chain(others.into_iter().flatten())
    }
}
