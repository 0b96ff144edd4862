//! A schema as the client wrote it, with its keywords checked and its references resolved.

use std::collections::BTreeSet;

use indexmap::{IndexMap, IndexSet};

use super::numbers::Numbers;
use super::shape::{Constant, Count};
use super::strings::{Pattern, Strings};
use crate::grammar::Types;

/// An index into [`Document::subschemas`].
pub type Id = usize;

pub struct Document {
    pub subschemas: Vec<Subschema>,
    pub root: Id,
    /// Whether some object may have to fit two subschemas, or only one of two.
    pub merges_objects: bool,
}

/// The default allows any value.
#[derive(Default, PartialEq)]
pub struct Subschema {
    pub types: Types,
    pub constants: Option<BTreeSet<Constant>>,
    /// These include the target of `$ref`.
    pub all_of: Vec<Id>,
    pub unions: Vec<Union>,
    pub numbers: Numbers,
    pub strings: Strings,
    pub prefix_items: Vec<Id>,
    pub items: Option<Id>,
    pub num_items: Count,
    pub properties: IndexMap<String, Id>,
    pub patterns: IndexMap<Pattern, Id>,
    pub additional: Option<Id>,
    pub required: IndexSet<String>,
    pub num_properties: Count,
    /// A keyword that was dropped may have listed more properties.
    pub is_incomplete: bool,
}

#[derive(PartialEq)]
pub struct Union {
    pub options: Vec<Id>,
    /// Whether it is a `oneOf`.
    pub is_exclusive: bool,
}

impl Subschema {
    /// The subschema that this one only refers to.
    pub fn alias(&self) -> Option<Id> {
        let &[target] = &self.all_of[..] else {
            return None;
        };
        let reference = Self {
            all_of: vec![target],
            ..Self::default()
        };
        (*self == reference).then_some(target)
    }

    pub fn lists_its_properties(&self) -> bool {
        !self.properties.is_empty()
            && (self.required.iter()).all(|name| self.properties.contains_key(name))
    }
}
