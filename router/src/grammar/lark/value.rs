//! Writes the rules for a schema's values.
//!
//! A value has at most one space between its tokens. The spaces belong to the punctuation's
//! lexemes, because llguidance's lexer is greedy and never takes a character back.

use std::collections::{BTreeSet, HashMap};

use super::any_order::Members;
use super::numbers::number;
use super::strings::{StringWriter, Texts};
use super::{Declared, Definition, LarkBuilder, Notation, literal, regex, repeat};
use crate::grammar::Types;
use crate::grammar::schema::{ANY, Array, Constant, Graph, Node, Object, Schema, Shape, Strings};

impl LarkBuilder {
    /// A rule for one value, with no whitespace before or after it.
    pub fn value(&mut self, schema: &Schema, notation: &Notation) -> Result<String, String> {
        self.within_limits(schema, |builder, schema| {
            let mut writer = ValueWriter {
                builder,
                graph: &schema.graph,
                notation,
                rules: HashMap::new(),
                pending: Vec::new(),
            };
            let rule = writer.union(schema.shapes(), schema.types());
            while let Some((node, declared)) = writer.pending.pop() {
                writer.builder.check_size(schema)?;
                let body = writer.union(schema.graph.nodes[node].iter(), Types::ALL);
                writer.builder.define(declared, "", &body);
            }
            Ok(rule)
        })
    }
}

struct ValueWriter<'a> {
    builder: &'a mut LarkBuilder,
    graph: &'a Graph,
    notation: &'a Notation,
    rules: HashMap<Node, String>,
    /// The nodes whose rules have no body yet. Recursion could overflow the stack.
    pending: Vec<(Node, Declared)>,
}

impl<'a> ValueWriter<'a> {
    /// Scalars are written at once, so that equal ones in different schemas share a rule.
    fn node(&mut self, node: Node) -> String {
        if let Some(rule) = self.rules.get(&node) {
            return rule.clone();
        }
        let shapes = &self.graph.nodes[node];
        let rule = if node == ANY {
            let num_definitions = self.builder.definitions.len();
            let rule = Declared(
                self.builder
                    .add(Definition::AnyValue(self.notation.clone())),
            );
            self.pending
                .extend((rule.0 == num_definitions).then_some((node, rule)));
            rule.to_string()
        } else if shapes
            .iter()
            .any(|shape| matches!(shape, Shape::Array(_) | Shape::Object(_)))
        {
            let rule = self.builder.declare();
            self.pending.push((node, rule));
            rule.to_string()
        } else {
            self.union(shapes.iter(), Types::ALL)
        };
        self.rules.insert(node, rule.clone());
        rule
    }

    fn union(&mut self, shapes: impl Iterator<Item = &'a Shape>, types: Types) -> String {
        let (mut options, mut constants) = (Vec::new(), BTreeSet::new());
        for shape in shapes {
            match shape {
                Shape::Constants(values) => {
                    constants.extend(values.iter().filter(|value| types.has(value.types())))
                }
                Shape::Number(numbers) if numbers.multiple_of.is_empty() => {
                    let number = number(self.builder, numbers);
                    options.push(self.builder.lexeme(number));
                }
                Shape::Number(numbers) => {
                    options.push(
                        self.builder
                            .rule(format!("%json {}", numbers.for_llguidance())),
                    );
                }
                Shape::String(strings) => {
                    options.push(self.strings().string(&Texts::Except(strings, &[], &[])))
                }
                Shape::Array(array) => options.push(self.array(array)),
                Shape::Object(object) => options.push(self.object(object)),
            }
        }
        let texts = Vec::from_iter(constants.iter().filter_map(|constant| constant.as_str()));
        if !texts.is_empty() {
            options.push(self.strings().string(&Texts::Literals(texts)));
        }
        let words = Vec::from_iter(
            constants
                .iter()
                .flat_map(|constant| self.words(constant))
                .map(literal),
        );
        if !words.is_empty() {
            options.push(self.builder.lexeme(words.join(" | ")));
        }
        match options.len() {
            1 => options.remove(0),
            _ => self.builder.rule(options.join(" | ")),
        }
    }

    /// The spellings of a constant that is not a string.
    fn words(&self, constant: &'a Constant) -> Vec<&'a str> {
        let mut words = match constant {
            Constant::Null => vec!["null", "None"],
            Constant::Bool(false) => vec!["false", "False"],
            Constant::Bool(true) => vec!["true", "True"],
            Constant::Number(number) => vec![number.as_str()],
            Constant::String(_) => Vec::new(),
        };
        if *self.notation != Notation::Python {
            words.truncate(1);
        }
        words
    }

    fn array(&mut self, array: &Array) -> String {
        let comma = self.punctuation(" ?, ?");
        let num_listed = (array.prefix_items.len()).min(array.count.max.unwrap_or(usize::MAX));
        // This is built from the last item to the first, and matches the items from one of them on.
        let mut items = None;
        if array.count.after(num_listed).max != Some(0) {
            let item = self.node(array.items);
            let more = repeat(
                &format!("({comma} {item})"),
                array.count.after(num_listed + 1),
            );
            items = Some(self.builder.rule(format!("{item} {more}")));
        }
        for index in (0..num_listed).rev() {
            let item = self.node(array.prefix_items[index]);
            items = Some(match items {
                Some(rest) if index + 1 < array.count.min => {
                    self.builder.rule(format!("{item} {comma} {rest}"))
                }
                Some(rest) => self.builder.rule(format!("{item} | {item} {comma} {rest}")),
                None => item,
            });
        }
        self.enclose([r"\[", r"\]"], items, array.count.min == 0)
    }

    fn object(&mut self, object: &Object) -> String {
        let mut members = Members {
            required: Vec::new(),
            optional: Vec::new(),
            repeatable: Vec::new(),
            count: object.count,
        };
        for (name, property) in &object.properties {
            let member = self.member(&Texts::Literals(vec![name]), property.value);
            match property.is_required {
                true => members.required.extend(member),
                false => members.optional.extend(member),
            }
        }
        let names = Vec::from_iter(object.properties.keys().map(String::as_str));
        for (pattern, value) in &object.patterns {
            let keys = Strings::matching(vec![pattern.clone()]);
            (members.repeatable).extend(self.member(&Texts::Except(&keys, &names, &[]), *value));
        }
        let patterns = Vec::from_iter(object.patterns.iter().map(|(pattern, _)| pattern));
        let other_keys = Texts::Except(&Strings::default(), &names, &patterns);
        (members.repeatable).extend(self.member(&other_keys, object.additional));

        let may_be_empty = members.required.is_empty() && object.count.min == 0;
        let comma = self.punctuation(" ?, ?");
        let members = self.builder.nonempty_list(members, &comma);
        self.enclose([r"\{", r"\}"], members, may_be_empty)
    }

    /// Returns `None` if no value fits.
    fn member(&mut self, keys: &Texts, value: Node) -> Option<String> {
        self.graph.allows(value).then(|| {
            let (key, colon) = (self.strings().key(keys), self.punctuation(" ?: ?"));
            let value = self.node(value);
            self.builder.rule(format!("{key} {colon} {value}"))
        })
    }

    fn enclose(
        &mut self,
        [open, close]: [&str; 2],
        inside: Option<String>,
        may_be_empty: bool,
    ) -> String {
        let open = self.punctuation(&format!("{open} ?"));
        let mut options = Vec::new();
        if let Some(inside) = inside {
            options.push(format!(
                "{open} {inside} {}",
                self.punctuation(&format!(" ?{close}"))
            ));
        }
        if may_be_empty {
            options.push(format!("{open} {}", self.punctuation(close)));
        }
        self.builder.rule(options.join(" | "))
    }

    fn punctuation(&mut self, pattern: &str) -> String {
        self.builder.lexeme(regex(pattern))
    }

    fn strings(&mut self) -> StringWriter<'_> {
        StringWriter {
            builder: self.builder,
            notation: self.notation,
        }
    }
}
