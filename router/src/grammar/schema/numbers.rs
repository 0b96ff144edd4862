//! Constraints on a number.

use std::cmp::Ordering;
use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use serde_json::{Map, Number, Value, json};

use crate::grammar::errors::describe;

/// llguidance computes with bounds as 64-bit integers.
const MAX_BOUND_OF_MULTIPLES: f64 = 1e18;

/// The default is any number.
#[derive(Clone, Default, PartialEq)]
pub struct Numbers {
    pub is_integer: bool,
    pub min: Option<Bound>,
    pub max: Option<Bound>,
    pub multiple_of: Vec<f64>,
}

#[derive(Clone, PartialEq)]
pub struct Bound {
    /// As [`decimal`] writes it.
    pub value: String,
    pub is_exclusive: bool,
}

/// Writes a number with no exponent, no trailing zeros after a point and no sign on zero.
pub fn decimal(number: &Number) -> String {
    match number.as_f64() {
        Some(float) if number.is_f64() => (float + 0.0).to_string(),
        _ => number.to_string(),
    }
}

fn float(decimal: &str) -> f64 {
    decimal.parse().unwrap_or_default()
}

/// Floats cannot tell large integers apart.
fn compare(a: &str, b: &str) -> Ordering {
    match (a.parse::<i128>(), b.parse::<i128>()) {
        (Ok(a), Ok(b)) => a.cmp(&b),
        _ => float(a).total_cmp(&float(b)),
    }
}

impl Bound {
    /// `inside` is how the numbers within the bound compare with it.
    fn allows(&self, number: &str, inside: Ordering) -> bool {
        let order = compare(number, &self.value);
        order == inside || order.is_eq() && !self.is_exclusive
    }

    fn tighten(bound: &mut Option<Self>, other: Option<&Self>, inside: Ordering) {
        if let Some(other) = other
            && bound
                .as_ref()
                .is_none_or(|own| own.allows(&other.value, inside))
        {
            *bound = Some(other.clone());
        }
    }

    /// The nearest integer within the bound. `step` is 1 for a minimum, and -1 for a maximum.
    fn nearest_integer(&self, step: i128) -> i128 {
        let round = if step > 0 { f64::ceil } else { f64::floor };
        match self.value.parse::<i128>() {
            Ok(integer) => integer.saturating_add(step * i128::from(self.is_exclusive)),
            Err(_) => round(float(&self.value)) as i128,
        }
    }
}

impl Numbers {
    pub fn read(
        &mut self,
        keyword: &str,
        value: &Value,
        siblings: &Map<String, Value>,
    ) -> Result<(), String> {
        // In draft 4, an exclusive bound is a flag on the other one.
        let value = match (keyword, value) {
            ("exclusiveMinimum", Value::Bool(flag)) => siblings.get("minimum").filter(|_| *flag),
            ("exclusiveMaximum", Value::Bool(flag)) => siblings.get("maximum").filter(|_| *flag),
            _ => Some(value),
        };
        let Some(value) = value else {
            return Ok(());
        };
        let number = value
            .as_number()
            .ok_or_else(|| format!("`{keyword}` must be a number"))?;
        let bound = Bound {
            value: decimal(number),
            is_exclusive: keyword.starts_with("exclusive"),
        };
        match keyword {
            "multipleOf" => self.multiple_of.push(float(&bound.value)),
            "minimum" | "exclusiveMinimum" => {
                Bound::tighten(&mut self.min, Some(&bound), Ordering::Greater)
            }
            _ => Bound::tighten(&mut self.max, Some(&bound), Ordering::Less),
        }
        Ok(())
    }

    pub fn and(mut self, other: &Self) -> Self {
        Bound::tighten(&mut self.min, other.min.as_ref(), Ordering::Greater);
        Bound::tighten(&mut self.max, other.max.as_ref(), Ordering::Less);
        self.multiple_of.extend(&other.multiple_of);
        self
    }

    /// Whether a number is within the bounds, and a multiple up to rounding.
    pub fn allows(&self, number: &str) -> bool {
        let is_multiple = |divisor: &f64| {
            let quotient = float(number) / divisor;
            number == "0"
                || (quotient - quotient.round()).abs() <= quotient.abs() * 4.0 * f64::EPSILON
        };
        self.min
            .iter()
            .all(|min| min.allows(number, Ordering::Greater))
            && self
                .max
                .iter()
                .all(|max| max.allows(number, Ordering::Less))
            && self.multiple_of.iter().all(is_multiple)
    }

    pub fn is_satisfiable(&self) -> Result<bool, String> {
        if !self.multiple_of.is_empty() {
            let grammar =
                GrammarInit::Serialized(TopLevelGrammar::from_json_schema(self.for_llguidance()));
            let compile = || grammar.to_internal(None, ParserLimits::default());
            return match catch_unwind(AssertUnwindSafe(compile)).map_err(describe) {
                Err(error) if error.starts_with("Unsatisfiable") => Ok(false),
                compiled => compiled.map(|_| true),
            };
        }
        Ok(match (&self.min, &self.max) {
            (Some(min), Some(max)) if self.is_integer => {
                min.nearest_integer(1) <= max.nearest_integer(-1)
            }
            (Some(min), Some(max)) => {
                min.allows(&max.value, Ordering::Greater) && max.allows(&min.value, Ordering::Less)
            }
            _ => true,
        })
    }

    /// Lark has no syntax for multiples, so llguidance compiles them from this schema.
    pub fn for_llguidance(&self) -> Value {
        let multiples = self
            .multiple_of
            .iter()
            .map(|divisor| json!({"multipleOf": divisor}));
        let mut schema = json!({
            "type": if self.is_integer { "integer" } else { "number" },
            "allOf": Value::from_iter(multiples),
            "x-guidance": {"whitespace_flexible": false},
        });
        if let Some(min) = &self.min {
            let keyword = if min.is_exclusive {
                "exclusiveMinimum"
            } else {
                "minimum"
            };
            schema[keyword] = float(&min.value).max(-MAX_BOUND_OF_MULTIPLES).into();
        }
        if let Some(max) = &self.max {
            let keyword = if max.is_exclusive {
                "exclusiveMaximum"
            } else {
                "maximum"
            };
            schema[keyword] = float(&max.value).min(MAX_BOUND_OF_MULTIPLES).into();
        }
        schema
    }
}
