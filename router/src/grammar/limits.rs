//! Limits on costly grammars. llguidance has its own, but checks some of them only after it has
//! done the work.

/// The longest regular expression, or schema as JSON.
pub const MAX_GRAMMAR_BYTES: usize = 512 * 1024;
/// The longest grammar that schemas may be translated into.
pub const MAX_LARK_BYTES: usize = 2 * 1024 * 1024;
/// llguidance numbers a grammar's rules and terminals with 16 bits.
pub const MAX_SYMBOLS: usize = 65_000;
/// Subschemas inside one another, counted through `$ref`.
pub const MAX_DEPTH: usize = 64;
/// Steps to multiply out the `$ref`, `allOf` and `anyOf` of a schema, or of all of a request's
/// tools. A step copies one subschema, key or constant, so this bounds both time and memory.
const MAX_STEPS: usize = 2_000_000;
/// The parser's items for one place in the output. Each key that may come next is one.
pub const MAX_ITEMS_IN_ROW: usize = 20_000;

// The work grows with the square of each of these, or faster.
pub const MAX_PROPERTIES: usize = 1024;
pub const MAX_ONE_OF_OPTIONS: usize = 1024;
pub const MAX_PROPERTY_PATTERNS: usize = 64;
const MAX_REGEX_OPERATORS: usize = 512;

/// The keys of a wider object may repeat, so they cannot be counted.
pub const MAX_COUNTED_PROPERTIES: usize = 64;

/// The steps that one request's schemas may still take.
pub struct Budget {
    pub(super) steps: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { steps: MAX_STEPS }
    }
}

impl Budget {
    pub(super) fn spend(&mut self, steps: usize) -> Result<(), String> {
        let error = "the schema expands to more subschemas than can be compiled; \
                     simplify its `allOf`, `anyOf` and patterns";
        self.steps = self.steps.checked_sub(steps).ok_or(error)?;
        Ok(())
    }
}

pub fn check_size(size: usize, max: usize) -> Result<(), String> {
    match size <= max {
        true => Ok(()),
        false => Err(format!("it has {size} bytes, and the limit is {max}")),
    }
}

pub fn check_count(count: usize, max: usize, what: &str) -> Result<(), String> {
    match count <= max {
        true => Ok(()),
        false => Err(format!("the schema has {count} {what}; the limit is {max}")),
    }
}

pub fn check_depth(depth: usize) -> Result<(), String> {
    match depth <= MAX_DEPTH {
        true => Ok(()),
        false => Err(format!(
            "the schema is nested more than {MAX_DEPTH} levels deep"
        )),
    }
}

/// Unicode classes and runs of optional parts make a regex costly, so this counts their operators.
pub fn check_regex(regex: &str) -> Result<(), String> {
    let operators = ["?", "*", "{", "(", "\\p", "\\P"];
    match operators
        .iter()
        .flat_map(|text| regex.matches(text))
        .count()
    {
        ..=MAX_REGEX_OPERATORS => Ok(()),
        count => Err(format!(
            "a regular expression has {count} groups, repetitions and Unicode classes; \
             the limit is {MAX_REGEX_OPERATORS}"
        )),
    }
}
