//! Merges what several subschemas say about an array or an object.

use indexmap::IndexSet;
use llguidance::derivre::RegexAst;

use super::{BYTES_PER_STEP, LEXER_STEPS_PER_STEP, Merger};
use crate::grammar::limits::{MAX_COUNTED_PROPERTIES, check_count};
use crate::grammar::schema::shape::{ANY, Array, Count, NOTHING, Node, Object, Property};
use crate::grammar::schema::strings::{Pattern, Strings};
use crate::grammar::schema::subschema::{Id, Subschema};

impl Merger<'_> {
    pub(super) fn array(&mut self, parts: &[&Subschema]) -> Result<Array, String> {
        let length = parts
            .iter()
            .map(|part| part.prefix_items.len())
            .max()
            .unwrap_or(0);
        self.budget.spend(parts.len() * (length + 1))?;
        let mut item = |index| {
            let item = |part: &&Subschema| part.prefix_items.get(index).copied().or(part.items);
            self.node(parts.iter().filter_map(item))
        };
        Ok(Array {
            items: item(length),
            prefix_items: (0..length).map(item).collect(),
            count: (parts.iter()).fold(Count::default(), |count, part| count.and(part.num_items)),
        })
    }

    pub(super) fn object(&mut self, parts: &[&Subschema]) -> Result<Object, String> {
        let mut object = Object::default();
        let listed = parts.iter().flat_map(|part| part.properties.keys());
        let names = listed.chain(parts.iter().flat_map(|part| &part.required));
        for name in names {
            self.budget.spend(1 + name.len() / BYTES_PER_STEP)?;
            if !object.properties.contains_key(name) {
                object
                    .properties
                    .insert(name.clone(), self.property(parts, name)?);
            }
        }

        // A model invents properties if it may, so an object that lists some gets no others.
        let is_closed = !self.document.merges_objects
            && parts.iter().any(|part| part.lists_its_properties())
            && (parts.iter()).all(|part| part.additional.is_none() && !part.is_incomplete);
        object.additional = match is_closed {
            true => NOTHING,
            false => self.node(parts.iter().filter_map(|part| part.additional)),
        };
        let added = self.add_patterns(parts, &mut object);
        if self
            .mode
            .tolerate(added, "`patternProperties` that may overlap")?
            .is_none()
        {
            (object.patterns, object.additional) = (Vec::new(), ANY);
        }

        let count = (parts.iter()).fold(Count::default(), |count, part| {
            count.and(part.num_properties)
        });
        if count != Count::default() {
            let what = "properties in one object, and a bound on their number";
            let is_countable = check_count(object.properties.len(), MAX_COUNTED_PROPERTIES, what);
            if self
                .mode
                .tolerate(is_countable, "too many properties to count")?
                .is_some()
            {
                object.count = count;
            }
        }
        Ok(object)
    }

    fn property(&mut self, parts: &[&Subschema], name: &str) -> Result<Property, String> {
        self.budget.spend(parts.len())?;
        let mut ids: Vec<Id> = Vec::new();
        for part in parts {
            let before = ids.len();
            ids.extend(part.properties.get(name));
            for (pattern, &id) in &part.patterns {
                if self.fits(&Strings::matching(vec![pattern.clone()]), name)? {
                    ids.push(id);
                }
            }
            if ids.len() == before {
                ids.extend(part.additional);
            }
        }
        Ok(Property {
            value: self.node(ids),
            is_required: parts.iter().any(|part| part.required.contains(name)),
        })
    }

    /// Adds `patternProperties`, and forbids each kind of key that has no possible name left.
    fn add_patterns(&mut self, parts: &[&Subschema], object: &mut Object) -> Result<(), String> {
        let patterns: IndexSet<_> = parts.iter().flat_map(|part| part.patterns.keys()).collect();
        if patterns.is_empty() {
            return Ok(());
        }
        let names = || object.properties.keys().cloned().map(RegexAst::Literal);
        for (index, &pattern) in patterns.iter().enumerate() {
            for &earlier in patterns.iter().take(index) {
                if self.has_keys(vec![earlier.clone(), pattern.clone()], Vec::new())? {
                    return Err(
                        "a key can match two `patternProperties`; make them disjoint".to_owned(),
                    );
                }
            }
            let id = |part: &&Subschema| part.patterns.get(pattern).copied().or(part.additional);
            let value: Node = match self.has_keys(vec![pattern.clone()], names().collect())? {
                true => self.node(parts.iter().filter_map(id)),
                false => NOTHING,
            };
            object.patterns.push((pattern.clone(), value));
        }
        let regexes = patterns
            .iter()
            .map(|pattern| RegexAst::Regex(pattern.regex().to_owned()));
        if object.additional != NOTHING
            && !self.has_keys(Vec::new(), names().chain(regexes).collect())?
        {
            object.additional = NOTHING;
        }
        Ok(())
    }

    fn has_keys(&mut self, patterns: Vec<Pattern>, except: Vec<RegexAst>) -> Result<bool, String> {
        let mut automaton = Strings::matching(patterns).compile(except)?;
        self.budget
            .spend(automaton.cost() as usize / LEXER_STEPS_PER_STEP)?;
        Ok(!automaton.always_empty())
    }
}
