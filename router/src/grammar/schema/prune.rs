//! Removes the shapes that no value fits. A grammar would let a model begin one and never end it.

use super::shape::{ANY, Array, Count, Graph, NOTHING, Node, Object, Shape};
use crate::grammar::fallback::Mode;
use crate::grammar::limits::MAX_DEPTH;

/// Fails if no value fits `root`, which lenient mode prevents.
pub fn prune(graph: &mut Graph, root: Node, mode: Mode) -> Result<(), String> {
    // Parts mostly come after their containers. Each round reaches at least one level further out.
    let mut has_value = vec![false; graph.nodes.len()];
    has_value[ANY] = true;
    for _ in 0..=MAX_DEPTH {
        let before = has_value.clone();
        for (node, shapes) in graph.nodes.iter().enumerate().rev() {
            has_value[node] =
                has_value[node] || shapes.iter().any(|shape| is_satisfiable(shape, &has_value));
        }
        if has_value == before {
            break;
        }
    }
    if mode == Mode::Lenient {
        // Dropping the innermost contradiction may be enough to save its containers.
        for node in (NOTHING + 1..graph.nodes.len()).rev() {
            if !graph.nodes[node]
                .iter()
                .any(|shape| is_satisfiable(shape, &has_value))
            {
                mode.tolerate::<()>(Err(String::new()), "a subschema that no value fits")?;
                graph.nodes[node] = graph.nodes[ANY].clone();
            }
            has_value[node] = true;
        }
    }
    if !has_value[root] {
        return Err(describe_contradiction(graph, root, &has_value));
    }
    for (node, shapes) in graph.nodes.iter_mut().enumerate() {
        shapes.retain(|shape| has_value[node] && is_satisfiable(shape, &has_value));
        for shape in shapes {
            if let Shape::Array(array) = shape {
                array.count = num_items(array, &has_value);
            }
        }
    }
    Ok(())
}

/// Follows the required properties that no value fits, as far as they lead.
fn describe_contradiction(graph: &Graph, mut node: Node, has_value: &[bool]) -> String {
    let mut path = Vec::new();
    while let [Shape::Object(object)] = &graph.nodes[node][..]
        && path.len() < MAX_DEPTH
        && let Some((name, property)) = (object.properties.iter())
            .find(|(_, property)| property.is_required && !has_value[property.value])
    {
        path.push(name.as_str());
        node = property.value;
    }
    let place = match path.is_empty() {
        true => "it".to_owned(),
        false => format!("the required property {:.200}", path.join(".")),
    };
    format!("Unsatisfiable schema: no value fits {place}; check its `type`, constants and bounds")
}

fn is_satisfiable(shape: &Shape, has_value: &[bool]) -> bool {
    match shape {
        Shape::Array(array) => !num_items(array, has_value).is_empty(),
        Shape::Object(object) => {
            let mut required = object
                .properties
                .values()
                .filter(|property| property.is_required);
            required.all(|property| has_value[property.value])
                && !num_properties(object, has_value).is_empty()
        }
        _ => true,
    }
}

/// An array ends before the first item that no value fits.
fn num_items(array: &Array, has_value: &[bool]) -> Count {
    let mut items = array.prefix_items.iter().chain([&array.items]);
    (array.count).and(Count::at_most(items.position(|&item| !has_value[item])))
}

fn num_properties(object: &Object, has_value: &[bool]) -> Count {
    let properties = || object.properties.values();
    let is_closed = !object.other_values().any(|value| has_value[value]);
    object.count.and(Count {
        min: properties().filter(|property| property.is_required).count(),
        max: is_closed.then(|| {
            properties()
                .filter(|property| has_value[property.value])
                .count()
        }),
    })
}
