//! Numbers within bounds. These compare digits, so a bound may have any size.

use super::{LarkBuilder, regex};
use crate::grammar::schema::{Bound, Numbers};

const INTEGER: &str = "(0|[1-9][0-9]*)";
const FRACTION: &str = r"(\.[0-9]+)?";

/// A terminal expression for the numbers, apart from their `multipleOf`.
pub fn number(builder: &mut LarkBuilder, numbers: &Numbers) -> String {
    let (min, max) = (numbers.min.as_ref(), numbers.max.as_ref());
    let is_negative = |bound: &&Bound| bound.value.starts_with('-');
    let mut options = Vec::new();
    if max.is_none_or(|max| !is_negative(&max)) {
        options.push(unsigned(
            builder,
            numbers,
            min.filter(|min| !is_negative(min)),
            max,
        ));
    }
    if min.is_none_or(|min| is_negative(&min)) {
        let least = max.filter(|max| is_negative(max) || max.value == "0");
        options.push(format!(
            r#""-" ({})"#,
            unsigned(builder, numbers, least, min)
        ));
    }
    options.join(" | ")
}

/// The numbers between the absolute values of two bounds.
fn unsigned(
    builder: &mut LarkBuilder,
    numbers: &Numbers,
    least: Option<&Bound>,
    most: Option<&Bound>,
) -> String {
    let digits = |bound: &Bound| bound.value.trim_start_matches('-').to_owned();
    let form = if numbers.is_integer {
        INTEGER.to_owned()
    } else {
        format!("{INTEGER}{FRACTION}")
    };
    let mut parts = vec![regex(&form)];
    parts.extend(most.map(|most| regex(&below(&digits(most), !most.is_exclusive))));
    let least = least.filter(|least| least.value != "0" || least.is_exclusive);
    parts.extend(
        least.map(|least| format!("~{}", regex(&below(&digits(least), least.is_exclusive)))),
    );
    let plain = builder.terminal(parts.join(" & "));
    if numbers.is_integer {
        return plain;
    }
    // The digits before an exponent must be within the bounds too. Otherwise a model that wants 85
    // where the maximum is 1 could begin it, and would then be led to 85e-2.
    let mut options = vec![plain.clone()];
    if least.is_none_or(|least| least.value == "0") {
        options.push(format!("{plain} /[eE]-[0-9]+/"));
    }
    let Some(most) = most.map(digits) else {
        options.push(format!(r"{plain} /[eE]\+?[0-9]+/"));
        return options.join(" | ");
    };
    let whole = most.split('.').next().unwrap_or_default();
    if let exponent @ 1.. = whole.len() - 1 {
        let smaller = regex(&below(&exponent.to_string(), false));
        let mantissa = format!("({plain} & /[0-9]{FRACTION}/)");
        options.push(format!(r"{mantissa} /[eE]\+?0?/ (/{INTEGER}/ & {smaller})"));
        let leading = format!("{}.{}", &most[..1], most[1..].replace('.', ""));
        let is_inclusive = numbers
            .min
            .iter()
            .chain(&numbers.max)
            .all(|bound| !bound.is_exclusive || digits(bound) != most);
        let leading = regex(&below(
            leading.trim_end_matches('0').trim_end_matches('.'),
            is_inclusive,
        ));
        options.push(format!(r"({mantissa} & {leading}) /[eE]\+?0?{exponent}/"));
    }
    options.join(" | ")
}

/// Of the unsigned numbers without leading zeros, matches those that are less than `bound`, or
/// equal to it if `or_equal`.
fn below(bound: &str, or_equal: bool) -> String {
    let (whole, fraction) = bound.split_once('.').unwrap_or((bound, ""));
    let smaller = |digit: u8| (digit > b'0').then(|| format!("[0-{}]", char::from(digit - 1)));
    let mut options = Vec::new();
    if whole.len() > 1 {
        options.push(format!("[0-9]{{1,{}}}{FRACTION}", whole.len() - 1));
    }
    for (index, digit) in whole.bytes().enumerate() {
        let (same, rest) = (&whole[..index], whole.len() - index - 1);
        options
            .extend(smaller(digit).map(|digit| format!("{same}{digit}[0-9]{{{rest}}}{FRACTION}")));
    }
    if or_equal || !fraction.is_empty() {
        options.push(format!(r"{whole}(\.0+)?"));
    }
    let significant = fraction.trim_start_matches('0');
    let start = format!(r"{whole}\.0{{{}}}", fraction.len() - significant.len());
    for (index, digit) in significant.bytes().enumerate() {
        let rest = smaller(digit).map(|digit| format!("({digit}[0-9]*)?"));
        options.push(format!(
            "{start}{}{}",
            &significant[..index],
            rest.unwrap_or_default()
        ));
    }
    if or_equal && !fraction.is_empty() {
        options.push(format!("{start}{significant}0*"));
    }
    match options.is_empty() {
        // No text matches this.
        true => r"[^\s\S]".to_owned(),
        false => options.join("|"),
    }
}
