//! Derives the syntax of calls from turns that have one call and two.

use serde_json::{Value, json};

use super::probe::{argument, assistant, string_argument};
use super::turn::Turns;
use crate::chat::syntax::{Arguments, Atom, CallSyntax, Hole, Pattern, Piece, Tags};

/// `first` still has any empty thought, and `last` the end of the turn.
pub fn derive(turns: &Turns) -> Option<CallSyntax> {
    let (arguments, sample) = match call_turn(turns, &[string_argument()])? {
        turn if turn.iter().any(|piece| piece.is(Hole::Arguments)) => (Arguments::Json, None),
        _ => derive_fields(turns).map(|(arguments, sample)| (arguments, Some(sample)))?,
    };
    // Returns the text before, between and after the arguments of this many calls.
    let around_arguments = |count| -> Option<Vec<Pattern>> {
        let turn = call_turn(turns, &vec![string_argument(); count])?;
        let hole = [Piece {
            space: String::new(),
            atom: Atom::Hole(Hole::Arguments),
        }];
        let parts = split(&turn, sample.as_deref().unwrap_or(&hole));
        let has_name = |part: &Pattern| part.iter().any(|piece| piece.is(Hole::Name));
        let (last, heads) = parts.split_last()?;
        (heads.len() == count && heads.iter().all(has_name) && !has_name(last)).then_some(parts)
    };
    let one = around_arguments(1)?;
    let two = around_arguments(2).filter(|two| two[0] == one[0]);
    let mut last = with_and_without_id(&one[1], false);
    // DeepSeek's templates close the run only if it has several calls, but its models always do.
    if let Some(two) = two.as_ref().filter(|two| two[2] != one[1]) {
        last.extend(with_and_without_id(&two[2], false));
    }
    Some(CallSyntax {
        first: with_and_without_id(&one[0], true),
        variants: Vec::new(),
        next: two.map_or_else(Vec::new, |two| with_and_without_id(&two[1], false)),
        last,
        num_trailing_spaces: 0,
        arguments,
    })
}

/// A turn with these calls, in which their JSON and their indices have become holes.
fn call_turn(turns: &Turns, arguments: &[Value]) -> Option<Pattern> {
    let text = turns.probe.turn_text(&[assistant(&[], arguments)])?;
    // The second key ends in a letter, so that it sorts after the first.
    let mut text = text.replace(&second_key(), Hole::Key.placeholder());
    while let Some(json) = find_json(&text, &string_argument()) {
        text.replace_range(json, Hole::Arguments.placeholder());
    }
    let mut turn = turns.parse(&text);
    for piece in &mut turn.0 {
        if matches!(&piece.atom, Atom::Text(word) if word.parse::<u8>().is_ok()) {
            piece.atom = Atom::Hole(Hole::Word);
        }
    }
    Some(turn)
}

fn second_key() -> String {
    format!("{}b", Hole::Key.placeholder())
}

fn find_json(text: &str, wanted: &Value) -> Option<std::ops::Range<usize>> {
    text.match_indices('{').find_map(|(start, _)| {
        let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
        (values.next()?.ok()? == *wanted).then(|| start..start + values.byte_offset())
    })
}

fn split(mut pieces: &[Piece], separator: &[Piece]) -> Vec<Pattern> {
    let mut parts = Vec::new();
    while let Some(at) = pieces
        .windows(separator.len())
        .position(|run| run == separator)
    {
        parts.push(pieces[..at].into());
        pieces = &pieces[at + separator.len()..];
    }
    parts.push(pieces.into());
    parts
}

/// Derives arguments that are written one by one. Also returns how one string argument looks.
fn derive_fields(turns: &Turns) -> Option<(Arguments, Pattern)> {
    let value = Hole::Value.placeholder();
    let two = json!({Hole::Key.placeholder(): value, second_key(): value});
    // The turn is `head open VALUE close separator open VALUE close tail`.
    let turn = call_turn(turns, &[two])?;
    let (before, rest) = turn.split_once(Hole::Value)?;
    let (between, after) = rest.split_once(Hole::Value)?;
    let close = between.common_prefix(&after);
    let reopen = between.after(&close);
    let open = reopen.common_suffix(&before);
    let separator = Pattern::from(&reopen[..reopen.len() - open.len()]);
    let (head, tail) = (&before[..before.len() - open.len()], after.after(&close));
    let is_key = |piece: &Piece| piece.is(Hole::Key);
    if open.iter().filter(|piece| is_key(piece)).count() != 1 || close.iter().any(is_key) {
        return None;
    }
    // Returns the text around a value that starts with the placeholder and has `length` pieces.
    let tags = |value: Value, length: usize| {
        let turn = call_turn(turns, &[argument(value)])?;
        let field = turn.strip_prefix(head)?.strip_suffix(&*tail)?;
        let at = field.iter().position(|piece| piece.is(Hole::Value))?;
        let mut tags = Tags {
            open: field[..at].into(),
            padding: field[at].space.clone(),
            close: field.get(at + length..)?.into(),
        };
        // The space after a separator is missing before the first argument.
        tags.open.0.first_mut()?.space.clone_from(&open[0].space);
        Some(tags)
    };
    let string = tags(value.into(), 1)?;
    let mut number = tags(value.parse().ok()?, 1)?;
    let sample = open.then(&turn[before.len()..][..1]).then(&close);

    if number.close.is_empty() {
        let quote = match (&string.close[..], string.open.strip_prefix(&*number.open)?) {
            ([quote], [_]) if ["'", "\""].contains(&quote.text()) => None,
            ([quote], [_]) if quote.is_marker() => Some(quote.clone()),
            _ => return None,
        };
        let key = number.open;
        return Some((
            Arguments::Literals {
                separator,
                key,
                quote,
            },
            sample,
        ));
    }
    // A word that differs between a number's tag and a list's names the value's type.
    let list = call_turn(turns, &[argument(json!([value]))])?;
    for (piece, other) in number.open.0.iter_mut().zip(list.get(head.len()..)?) {
        if piece != other {
            piece.atom = Atom::Hole(Hole::Word);
        }
    }
    let of_lines = tags(format!("{value}\n{value}").into(), 2).filter(|tags| *tags != string);
    let arguments = Arguments::Tagged {
        separator,
        strings: [string].into_iter().chain(of_lines).collect(),
        others: number,
    };
    close.starts_with_marker().then_some((arguments, sample))
}

/// Templates write the id that a client gave to a call, but most models write none of their own.
/// An id that comes before a call's name is taken to be the model's.
fn with_and_without_id(pattern: &Pattern, is_first: bool) -> Vec<Pattern> {
    let position = |hole| pattern.iter().position(|piece| piece.is(hole));
    let Some(id) = position(Hole::Id) else {
        return vec![pattern.clone()];
    };
    let is_bound = |piece: &Piece| {
        piece.is_marker() || piece.is(Hole::Name) || ["{", "}", "[", "]"].contains(&piece.text())
    };
    let mut start = pattern[..id]
        .iter()
        .rposition(is_bound)
        .map_or(0, |at| at + 1);
    let end = (pattern[id..].iter().position(is_bound)).map_or(pattern.len(), |at| id + at);
    let follows_name = position(Hole::Name).is_some_and(|name| name < id);
    let is_alone = end - start == 1;
    if !follows_name
        && (is_first || is_alone || pattern.get(end).is_some_and(|of| of.is(Hole::Name)))
    {
        return vec![pattern.clone()];
    }
    if is_alone && pattern[..start].last().is_some_and(Piece::is_marker) {
        // A marker such as `[CALL_ID]` goes with it.
        start -= 1;
    }
    let without = Pattern::from(&pattern[..start]).then(&pattern[end..]);
    // Nothing would tell where an id among plain words ends.
    let is_delimited = is_alone || pattern[id.saturating_sub(1)].text() == "\"";
    [without]
        .into_iter()
        .chain(is_delimited.then(|| pattern.clone()))
        .collect()
}
