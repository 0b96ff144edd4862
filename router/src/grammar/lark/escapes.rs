//! Regular expressions for all the ways to write a set of characters between quotes.

use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir};

/// The kinds of string that have escapes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Quoting {
    Json,
    Python { quote: char },
}

impl Quoting {
    pub fn quote(self) -> char {
        match self {
            Self::Json => '"',
            Self::Python { quote } => quote,
        }
    }
}

/// A hexadecimal digit of an escape: the text before it, its lowest value, and how many bits of the
/// character it holds.
type Digit = (&'static str, u32, u32);
const HEX: Digit = ("", 0, 4);
const BYTE: [Digit; 2] = [(r"\\x", 0, 4), HEX];
const CODE_UNIT: [Digit; 4] = [(r"\\u", 0, 4), HEX, HEX, HEX];
/// A high and a low surrogate hold ten bits each of the distance from U+10000.
const SURROGATE_PAIR: [Digit; 6] = [
    (r"\\u[dD]", 0x8, 2),
    HEX,
    HEX,
    (r"\\u[dD]", 0xc, 2),
    HEX,
    HEX,
];
const CODE_POINT: [Digit; 6] = [(r"\\U00", 0, 1), HEX, HEX, HEX, HEX, HEX];

pub fn class(ranges: &[(char, char)]) -> ClassUnicode {
    ClassUnicode::new(
        ranges
            .iter()
            .map(|&(first, last)| ClassUnicodeRange::new(first, last)),
    )
}

/// No encoder escapes these, so keys and enums made of them stay plain literals.
pub fn is_plain(character: char) -> bool {
    character.is_ascii_alphanumeric() || " _-.".contains(character)
}

/// Matches one of `characters`, as it is or escaped.
pub fn spellings(characters: &ClassUnicode, quoting: Quoting) -> String {
    let quote = quoting.quote();
    let mut needs_escape = class(&[('\0', '\x1f'), ('\\', '\\'), (quote, quote)]);
    let mut short = vec![
        ('"', "\""),
        ('\\', r"\\"),
        ('/', "/"),
        ('\x08', "b"),
        ('\x0c', "f"),
        ('\n', "n"),
        ('\r', "r"),
        ('\t', "t"),
    ];
    let mut numeric = vec![(0, &CODE_UNIT[..]), (0x10000, &SURROGATE_PAIR)];
    if quoting != Quoting::Json {
        needs_escape.difference(&class(&[('\t', '\n'), ('\r', '\r')]));
        short.push(('\'', "'"));
        numeric.extend([(0, &BYTE[..]), (0, &CODE_POINT)]);
    }
    let mut raw = characters.clone();
    raw.difference(&needs_escape);
    let mut options = vec![Hir::class(Class::Unicode(raw)).to_string()];

    // A range of characters can span the surrogates, which are not characters.
    let ranges = characters.iter().flat_map(|range| {
        let (first, last) = (u32::from(range.start()), u32::from(range.end()));
        [(first, last.min(0xd7ff)), (first.max(0xe000), last)]
    });
    let ranges = Vec::from_iter(ranges.filter(|(first, last)| first <= last));
    short.retain(|&(character, _)| !overlapping(&ranges, character.into(), 1).is_empty());
    if !short.is_empty() {
        options.push(format!(
            r"\\[{}]",
            String::from_iter(short.iter().map(|escape| escape.1))
        ));
    }
    options.extend(
        numeric
            .into_iter()
            .filter_map(|(base, digits)| hex_digits(&ranges, base, digits)),
    );
    options.join("|")
}

/// Those of the sorted, inclusive `ranges` that have any of the `size` values from `base` on.
fn overlapping(ranges: &[(u32, u32)], base: u32, size: u32) -> &[(u32, u32)] {
    let ranges = &ranges[ranges.partition_point(|&(_, last)| last < base)..];
    &ranges[..ranges.partition_point(|&(first, _)| first < base + size)]
}

/// Matches the values in `ranges` that `digits` can add to `base`, if there are any.
fn hex_digits(ranges: &[(u32, u32)], base: u32, digits: &[Digit]) -> Option<String> {
    let size = 1 << digits.iter().map(|digit| digit.2).sum::<u32>();
    let ranges = overlapping(ranges, base, size);
    let &(first, last) = ranges.first()?;
    let Some((&(prefix, lowest, bits), rest)) = digits.split_first() else {
        return Some(String::new());
    };
    let is_full = first <= base && base + size - 1 <= last;
    // The digits are grouped by what may follow them.
    let mut groups: Vec<(String, String)> = Vec::new();
    for value in 0..1 << bits {
        let tail = match groups.first() {
            Some((_, tail)) if is_full => Some(tail.clone()),
            _ => hex_digits(ranges, base + value * (size >> bits), rest),
        };
        let Some(tail) = tail else { continue };
        let digit = match lowest + value {
            digit @ ..10 => format!("{digit}"),
            digit => format!("{digit:x}{digit:X}"),
        };
        match groups.iter_mut().find(|group| group.1 == tail) {
            Some(group) => group.0 += &digit,
            None => groups.push((digit, tail)),
        }
    }
    let options = groups
        .iter()
        .map(|(digits, tail)| format!("[{digits}]{tail}"));
    let options = Vec::from_iter(options)
        .join("|")
        .replace("0123456789aAbBcCdDeEfF", "0-9a-fA-F");
    Some(match groups.len() {
        1 => format!("{prefix}{options}"),
        _ => format!("{prefix}(?:{options})"),
    })
}
