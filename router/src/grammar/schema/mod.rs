//! Reduces a client's JSON Schema to a graph that `lark/` can write down as a grammar.
//!
//! `read` checks the keywords, `merge` multiplies out `$ref`, `allOf` and the unions, and `prune`
//! removes what no value can fit.

mod formats;
mod merge;
mod numbers;
mod one_of;
mod prune;
mod read;
mod shape;
mod strings;
mod subschema;

use std::sync::Arc;

use indexmap::IndexSet;
use serde_json::Value;

use super::Types;
use super::errors::describe;
use super::fallback::Mode;
use super::lark::raw_text;
use super::limits::{Budget, MAX_GRAMMAR_BYTES, check_size};
pub(super) use numbers::{Bound, Numbers};
pub(super) use shape::{ANY, Array, Constant, Count, Graph, Node, Object, Shape};
pub(super) use strings::{Pattern, Strings};

/// A cheap handle on a schema, or on the part of one that describes a property.
#[derive(Clone)]
pub struct Schema {
    pub(super) graph: Arc<Graph>,
    /// A value fits one of these. Each has at least one shape.
    nodes: Vec<Node>,
    /// Values of other types do not fit, whatever the nodes allow.
    types: Types,
    pub(super) mode: Mode,
}

impl Schema {
    /// A tool's `parameters`, narrowed to objects. This fails only if `is_strict`. All the tools of
    /// a request share one `budget`.
    pub fn of_arguments(
        parameters: &Value,
        is_strict: bool,
        budget: &mut Budget,
    ) -> Result<Self, String> {
        let mode = if is_strict {
            Mode::Strict
        } else {
            Mode::Lenient
        };
        if is_strict {
            check_size(parameters.to_string().len(), MAX_GRAMMAR_BYTES)?;
        }
        Self::new(parameters, Types::OBJECT, mode, budget)
    }

    pub(super) fn parse(json: &str) -> Result<Self, String> {
        check_size(json.len(), MAX_GRAMMAR_BYTES)?;
        let schema = serde_json::from_str(json).map_err(describe)?;
        Self::new(&schema, Types::ALL, Mode::Strict, &mut Budget::default())
    }

    fn new(schema: &Value, types: Types, mode: Mode, budget: &mut Budget) -> Result<Self, String> {
        let document = read::read(schema, types, mode, budget)?;
        let (mut graph, root, unions) = merge::merge(&document, mode, budget)?;
        prune::prune(&mut graph, root, mode)?;
        let overlap = one_of::check(&graph, &unions, budget);
        mode.tolerate(overlap, "a `oneOf` whose options may overlap")?;
        Ok(Self {
            graph: Arc::new(graph),
            nodes: vec![root],
            types,
            mode,
        })
    }

    /// The listed properties, each with whether it is required. For a union of objects, these
    /// allow whatever any option allows, and require what all of them require.
    pub fn properties(&self) -> Vec<(String, Self, bool)> {
        let names = self.objects().flat_map(|object| object.properties.keys());
        let property = |name: &String| {
            let schema = self.union(self.objects().flat_map(|object| object.values_of(name)))?;
            let is_required = self.objects().all(|object| object.requires(name));
            Some((name.clone(), schema, is_required))
        };
        let names: IndexSet<_> = names.collect();
        names.into_iter().filter_map(property).collect()
    }

    /// The values of keys that are not listed, or `None` if the object is closed.
    pub fn other_properties(&self) -> Option<Self> {
        self.union(self.objects().flat_map(Object::other_values))
    }

    /// A Lark terminal expression for the unquoted text of the strings that fit, if any do.
    pub fn raw_strings(&self) -> Option<String> {
        raw_text(self.shapes()).filter(|_| self.types.has_string())
    }

    /// Returns `None` if only strings fit.
    pub fn without_strings(&self) -> Option<Self> {
        let types = self.types().without(Types::STRING);
        (types != Types::NONE).then(|| Self {
            types,
            ..self.clone()
        })
    }

    /// The types of the values that fit.
    pub fn types(&self) -> Types {
        (self.shapes().map(Shape::types).fold(Types::NONE, Types::or)).and(self.types)
    }

    /// The schema that allows any value of the same types.
    pub fn unconstrained(&self) -> Self {
        Self {
            nodes: vec![ANY],
            types: self.types(),
            ..self.clone()
        }
    }

    pub fn is_lenient(&self) -> bool {
        self.mode == Mode::Lenient
    }

    pub(super) fn is_unconstrained(&self) -> bool {
        self.nodes == [ANY]
    }

    /// A value has one of these shapes. Some constants among them may be of the wrong type.
    pub(super) fn shapes(&self) -> impl Iterator<Item = &Shape> {
        let shapes = self.nodes.iter().flat_map(|&node| &self.graph.nodes[node]);
        shapes.filter(|shape| shape.types().has(self.types))
    }

    fn objects(&self) -> impl Iterator<Item = &Object> {
        self.shapes().filter_map(|shape| match shape {
            Shape::Object(object) => Some(object),
            _ => None,
        })
    }

    fn union(&self, nodes: impl Iterator<Item = Node>) -> Option<Self> {
        let nodes: IndexSet<_> = nodes.filter(|&node| self.graph.allows(node)).collect();
        (!nodes.is_empty()).then(|| Self {
            graph: Arc::clone(&self.graph),
            nodes: nodes.into_iter().collect(),
            types: Types::ALL,
            mode: self.mode,
        })
    }
}
