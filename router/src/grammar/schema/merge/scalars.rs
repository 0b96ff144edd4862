//! Merges what several subschemas say about constants, numbers and strings.

use std::collections::BTreeSet;

use llguidance::derivre::Regex;

use super::{BYTES_PER_STEP, LEXER_STEPS_PER_STEP, Merger, STEPS_PER_MULTIPLE_OF};
use crate::grammar::Types;
use crate::grammar::schema::numbers::Numbers;
use crate::grammar::schema::shape::{Constant, Shape};
use crate::grammar::schema::strings::Strings;
use crate::grammar::schema::subschema::Subschema;

impl Merger<'_> {
    /// Some value fits each of the shapes that this returns.
    pub(super) fn scalars(
        &mut self,
        parts: &[&Subschema],
        types: Types,
    ) -> Result<Vec<Shape>, String> {
        let mut numbers = Numbers {
            is_integer: !types.has(Types::FRACTION),
            ..Numbers::default()
        };
        let mut strings = Strings::default();
        for part in parts {
            numbers = numbers.and(&part.numbers);
            strings = strings.and(&part.strings);
            let bytes = part
                .strings
                .patterns
                .iter()
                .map(|pattern| pattern.regex().len());
            self.budget
                .spend(1 + strings.patterns.len() + bytes.sum::<usize>() / BYTES_PER_STEP)?;
        }
        let has_strings = types.has(Types::STRING) && self.check_strings(&mut strings)?;

        let mut shapes = Vec::new();
        let enums = Vec::from_iter(parts.iter().filter_map(|part| part.constants.as_ref()));
        let keywords = [Constant::Null, Constant::Bool(false), Constant::Bool(true)].into();
        let candidates = enums.iter().copied().min_by_key(|values| values.len());
        let mut constants = BTreeSet::new();
        for value in candidates.unwrap_or(&keywords) {
            self.budget
                .spend(enums.len() + value.as_str().map_or(0, str::len) / BYTES_PER_STEP)?;
            let fits = types.has(value.types())
                && enums.iter().all(|values| values.contains(value))
                && match value {
                    Constant::Number(number) => numbers.allows(number),
                    Constant::String(text) => has_strings && self.fits(&strings, text)?,
                    _ => true,
                };
            constants.extend(fits.then(|| value.clone()));
        }
        shapes.extend((!constants.is_empty()).then_some(Shape::Constants(constants)));
        if enums.is_empty() {
            if types.has(Types::INTEGER) && self.check_numbers(&mut numbers)? {
                shapes.push(Shape::Number(numbers));
            }
            shapes.extend(has_strings.then_some(Shape::String(strings)));
        }
        Ok(shapes)
    }

    /// Whether any number fits. Lenient mode may drop `multipleOf`.
    fn check_numbers(&mut self, numbers: &mut Numbers) -> Result<bool, String> {
        self.budget
            .spend(numbers.multiple_of.len() * STEPS_PER_MULTIPLE_OF)?;
        let what = "a `multipleOf` with too many digits";
        match self.mode.tolerate(numbers.is_satisfiable(), what)? {
            Some(is_satisfiable) => Ok(is_satisfiable),
            None => {
                numbers.multiple_of.clear();
                numbers.is_satisfiable()
            }
        }
    }

    /// Whether any string fits. Lenient mode may drop the patterns.
    fn check_strings(&mut self, strings: &mut Strings) -> Result<bool, String> {
        if strings.length.is_empty() {
            return Ok(false);
        }
        match &strings.patterns[..] {
            [] => return Ok(true),
            [pattern]
                if strings.length == Default::default()
                    && pattern.hir().properties().minimum_len().is_some() =>
            {
                return Ok(true);
            }
            _ => {}
        }
        let is_empty = self.automaton(strings).map(Regex::always_empty);
        let is_empty = self
            .mode
            .tolerate(is_empty, "a `pattern` that is too complex")?;
        if is_empty.is_none() {
            strings.patterns.clear();
        }
        Ok(is_empty != Some(true))
    }

    pub(super) fn fits(&mut self, strings: &Strings, text: &str) -> Result<bool, String> {
        if strings.patterns.is_empty() {
            let (length, bounds) = (text.chars().count(), strings.length);
            return Ok(length >= bounds.min && bounds.max.is_none_or(|max| length <= max));
        }
        let automaton = self.automaton(strings)?;
        let before = automaton.cost();
        let fits = automaton.is_match(text);
        let cost = (automaton.cost() - before) as usize;
        self.budget
            .spend(1 + cost / LEXER_STEPS_PER_STEP)
            .map(|()| fits)
    }

    fn automaton(&mut self, strings: &Strings) -> Result<&mut Regex, String> {
        if !self.automata.contains_key(strings) {
            self.budget.spend(1)?;
            let automaton = strings.compile(Vec::new());
            let cost = automaton.as_ref().map_or(20_000, Regex::cost) as usize;
            self.automata.insert(strings.clone(), automaton);
            self.budget.spend(cost / LEXER_STEPS_PER_STEP)?;
        }
        let automaton = self
            .automata
            .get_mut(strings)
            .expect("it was just inserted");
        automaton.as_mut().map_err(|error| error.clone())
    }
}
