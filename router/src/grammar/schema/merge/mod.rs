//! Multiplies out `$ref`, `allOf`, `anyOf` and `oneOf`.
//!
//! A node stands for a set of subschemas that a value must all fit. Each set becomes a node only
//! once, which also ends recursion.

mod containers;
mod scalars;

use std::collections::HashMap;

use indexmap::IndexMap;
use llguidance::derivre::Regex;

use super::shape::{ANY, Graph, NOTHING, Node, Shape};
use super::strings::Strings;
use super::subschema::{Document, Id, Subschema};
use crate::grammar::Types;
use crate::grammar::fallback::Mode;
use crate::grammar::limits::{Budget, MAX_ITEMS_IN_ROW, check_count, check_depth};

// What other work costs, in the steps of a `Budget`.
const BYTES_PER_STEP: usize = 4;
const LEXER_STEPS_PER_STEP: usize = 16;
const STEPS_PER_SHAPE: usize = 8;
const STEPS_PER_MULTIPLE_OF: usize = 200;

/// For each `oneOf`, named by its first option, the option that was taken.
pub type Choices = Vec<(Id, Id)>;
/// The shapes of one node that came from a `oneOf`.
pub type ExclusiveShapes = Vec<(Choices, Shape)>;

/// Returns the graph, its root, and the shapes that `oneOf` needs to be disjoint.
pub fn merge(
    document: &Document,
    mode: Mode,
    budget: &mut Budget,
) -> Result<(Graph, Node, Vec<ExclusiveShapes>), String> {
    let mut merger = Merger {
        document,
        mode,
        sets: IndexMap::from([(Vec::new(), 0), (vec![Id::MAX], 0)]),
        depth: 0,
        budget,
        automata: HashMap::new(),
        exclusive: Vec::new(),
    };
    let mut graph = Graph::new();
    let root = graph.nodes.len();
    merger.sets.insert(vec![document.root], 0);
    while let Some((set, &depth)) = merger.sets.get_index(graph.nodes.len()) {
        let set = set.clone();
        merger.depth = depth;
        // One costly subschema must leave steps for the others.
        let reserve = if mode == Mode::Lenient {
            merger.budget.steps / 2
        } else {
            0
        };
        merger.budget.steps -= reserve;
        let num_sets = merger.sets.len();
        let shapes = mode.tolerate(merger.shapes(&set), "a subschema that is too complex")?;
        merger.budget.steps += reserve;
        if shapes.is_none() {
            merger.sets.truncate(num_sets);
        }
        graph
            .nodes
            .push(shapes.unwrap_or_else(|| graph.nodes[ANY].clone()));
    }
    Ok((graph, root, merger.exclusive))
}

struct Merger<'a> {
    document: &'a Document,
    mode: Mode,
    /// Each node's subschemas, in order, with how deep in the value it first occurs.
    sets: IndexMap<Vec<Id>, usize>,
    depth: usize,
    budget: &'a mut Budget,
    automata: HashMap<Strings, Result<Regex, String>>,
    exclusive: Vec<ExclusiveShapes>,
}

/// One way through a node's unions. A value must fit the plain keywords of all the parts.
#[derive(Clone, Default)]
struct Alternative<'a> {
    parts: Vec<&'a Subschema>,
    types: Types,
    choices: Choices,
}

impl<'a> Merger<'a> {
    /// The node for a value that is one level deeper, and must fit all of `ids`.
    fn node(&mut self, ids: impl IntoIterator<Item = Id>) -> Node {
        let subschemas = &self.document.subschemas;
        let resolve = |id| {
            let targets = std::iter::successors(Some(id), |&id: &Id| subschemas[id].alias());
            // Aliases can form a cycle.
            targets.take(8).last().unwrap_or(id)
        };
        let mut set = Vec::from_iter(ids.into_iter().map(resolve));
        if set.iter().any(|&id| subschemas[id].types == Types::NONE) {
            return NOTHING;
        }
        set.retain(|&id| subschemas[id] != Subschema::default());
        set.sort_unstable();
        set.dedup();
        let entry = self.sets.entry(set);
        let node = entry.index();
        entry.or_insert(self.depth + 1);
        node
    }

    fn shapes(&mut self, set: &[Id]) -> Result<Vec<Shape>, String> {
        check_depth(self.depth)?;
        let mut alternatives = vec![Alternative::default()];
        for &id in set {
            alternatives = self.expand(alternatives, id, &mut Vec::new())?;
        }
        let (mut all_shapes, mut exclusive) = (Vec::new(), Vec::new());
        for Alternative {
            parts,
            types,
            choices,
        } in alternatives
        {
            let mut shapes = self.scalars(&parts, types)?;
            if parts.iter().all(|part| part.constants.is_none()) {
                if types.has(Types::ARRAY) {
                    shapes.push(Shape::Array(self.array(&parts)?));
                }
                if types.has(Types::OBJECT) {
                    shapes.push(Shape::Object(self.object(&parts)?));
                }
            }
            self.budget.spend(shapes.len() * STEPS_PER_SHAPE)?;
            if !choices.is_empty() {
                exclusive.extend(shapes.iter().map(|shape| (choices.clone(), shape.clone())));
            }
            all_shapes.extend(shapes);
        }
        // The parser tries all options at once. It needs items to spare for their values.
        let width = all_shapes.iter().map(|shape| match shape {
            Shape::Constants(_) => 0,
            Shape::Object(object) => 4 + object.properties.len(),
            _ => 4,
        });
        check_count(
            width.sum(),
            MAX_ITEMS_IN_ROW * 3 / 4,
            "keys and options for one value",
        )?;
        self.exclusive.push(exclusive);
        Ok(all_shapes)
    }

    /// Narrows the alternatives to what also fits subschema `id`, which was reached through `path`.
    fn expand(
        &mut self,
        mut alternatives: Vec<Alternative<'a>>,
        id: Id,
        path: &mut Vec<Id>,
    ) -> Result<Vec<Alternative<'a>>, String> {
        check_depth(path.len())?;
        self.budget.spend(alternatives.len())?;
        let subschema = &self.document.subschemas[id];
        alternatives.retain_mut(|alternative| {
            alternative.parts.push(subschema);
            alternative.types = alternative.types.and(subschema.types);
            alternative.types != Types::NONE
        });
        // An option that only leads back to its own union adds no values.
        if alternatives.is_empty() || path.contains(&id) {
            return Ok(Vec::new());
        }
        path.push(id);
        for &part in &subschema.all_of {
            self.budget.spend(1)?;
            alternatives = self.expand(alternatives, part, path)?;
        }
        for union in &subschema.unions {
            let before = std::mem::take(&mut alternatives);
            for &option in &union.options {
                self.budget.spend(
                    1 + before
                        .iter()
                        .map(|alternative| alternative.parts.len())
                        .sum::<usize>(),
                )?;
                let mut copies = before.clone();
                for copy in copies.iter_mut().filter(|_| union.is_exclusive) {
                    copy.choices.push((union.options[0], option));
                }
                alternatives.extend(self.expand(copies, option, path)?);
            }
        }
        path.pop();
        Ok(alternatives)
    }
}
