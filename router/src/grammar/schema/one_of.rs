//! A grammar cannot tell that a value fits only one option. So it enforces a `oneOf` as an `anyOf`,
//! which is the same if no value fits two options.

use std::cell::Cell;
use std::mem::discriminant;

use super::merge::{Choices, ExclusiveShapes};
use super::shape::{Constant, Graph, Object, Shape};
use crate::grammar::limits::Budget;

/// How deep in two objects to look for the property that tells them apart.
const MAX_LEVELS: usize = 8;
/// A step of merging is as much work as this many comparisons.
const COMPARISONS_PER_STEP: usize = 16;

pub fn check(graph: &Graph, nodes: &[ExclusiveShapes], budget: &mut Budget) -> Result<(), String> {
    // Other tools' schemas need steps too.
    let reserve = budget.steps / 2;
    let search = Search {
        graph,
        comparisons: Cell::new((budget.steps - reserve) * COMPARISONS_PER_STEP),
    };
    let are_disjoint = nodes
        .iter()
        .all(|shapes| search.are_options_disjoint(shapes));
    budget.steps = reserve + search.comparisons.get() / COMPARISONS_PER_STEP;
    match are_disjoint {
        true => Ok(()),
        false => Err("the options of a `oneOf` may overlap; use `anyOf`".to_owned()),
    }
}

/// Whether two shapes come from different options of one `oneOf`.
fn are_rivals(a: &Choices, b: &Choices) -> bool {
    (a.iter()).any(|&(union, option)| b.iter().any(|other| other.0 == union && other.1 != option))
}

struct Search<'a> {
    graph: &'a Graph,
    comparisons: Cell<usize>,
}

impl Search<'_> {
    fn spend(&self, comparisons: usize) -> bool {
        let remaining = self.comparisons.get().checked_sub(comparisons);
        self.comparisons.set(remaining.unwrap_or(0));
        remaining.is_some()
    }

    fn are_options_disjoint(&self, shapes: &ExclusiveShapes) -> bool {
        shapes.iter().enumerate().all(|(index, (choices, shape))| {
            shapes[..index].iter().all(|(other_choices, other)| {
                let are_disjoint = |levels| self.are_disjoint(shape, other, levels);
                self.spend(choices.len() * other_choices.len())
                    && (!are_rivals(choices, other_choices) || (1..=MAX_LEVELS).any(are_disjoint))
            })
        })
    }

    /// `false` means only that no proof was found.
    fn are_disjoint(&self, a: &Shape, b: &Shape, levels: usize) -> bool {
        self.spend(1)
            && match (a, b) {
                (Shape::Constants(a), Shape::Constants(b)) => {
                    self.spend(a.len().min(b.len())) && a.is_disjoint(b)
                }
                (Shape::Constants(constants), other) | (other, Shape::Constants(constants)) => {
                    let may_fit = |constant: &Constant| match (constant, other) {
                        (Constant::Number(number), Shape::Number(numbers)) => {
                            numbers.allows(number)
                        }
                        (Constant::String(_), Shape::String(_)) => true,
                        _ => false,
                    };
                    self.spend(constants.len()) && !constants.iter().any(may_fit)
                }
                (Shape::Object(a), Shape::Object(b)) => {
                    levels > 0
                        && (self.differ_in_required(a, b, levels)
                            || self.differ_in_required(b, a, levels))
                }
                _ => discriminant(a) != discriminant(b),
            }
    }

    /// Whether `a` requires a property with values that `b` does not allow.
    fn differ_in_required(&self, a: &Object, b: &Object, levels: usize) -> bool {
        let nodes = &self.graph.nodes;
        a.properties.iter().any(|(name, property)| {
            let mut others = b.values_of(name).flat_map(|node| &nodes[node]);
            self.spend(1)
                && property.is_required
                && others.all(|other| {
                    (nodes[property.value].iter())
                        .all(|own| self.are_disjoint(own, other, levels - 1))
                })
        })
    }
}
