//! The values of `format` that are enforced. Any other is an annotation.
//!
//! llguidance knows the same ones, but applies them only to JSON strings without escapes.

use std::collections::HashMap;
use std::sync::LazyLock;

use super::strings::Pattern;

pub fn pattern(format: &str) -> Option<Pattern> {
    static PATTERNS: LazyLock<HashMap<&str, Pattern>> = LazyLock::new(|| {
        let parse =
            |regex| Pattern::parse(&format!("^({regex})$")).expect("a format's regex is valid");
        regexes().map(|(name, regex)| (name, parse(regex))).into()
    });
    PATTERNS.get(format).cloned()
}

fn regexes() -> [(&'static str, String); 10] {
    // RFC 3339, except that February has 29 days in every year.
    let date = r"\d{4}-((0[1-9]|1[0-2])-(0[1-9]|[12]\d)|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)";
    let minutes = r"([01]\d|2[0-3]):[0-5]\d";
    let time = format!(r"{minutes}:([0-5]\d|60)(\.\d+)?([zZ]|[+-]{minutes})");
    let days = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)";
    let hours = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)";

    // RFC 3986.
    let hex = "[0-9a-fA-F]";
    let octet = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)";
    let ipv4 = format!(r"{octet}(\.{octet}){{3}}");
    let ipv6 = ipv6(&format!("{hex}{{1,4}}"), &ipv4);
    let char_or = |extra: &str| format!(r"([\w.~!$&'()*+,;={extra}-]|%{hex}{hex})");
    let (name, user, path, query) = (char_or(""), char_or(":"), char_or(":@/"), char_or(":@/?"));
    let host = format!(r"(\[({ipv6}|v{hex}+\.[\w.~!$&'()*+,;=:-]+)\]|{name}*)");
    let hierarchy = format!(
        r"(//({user}*@)?{host}(:\d*)?(/{path}*)?|/?({}{path}*)?)",
        char_or(":@")
    );

    // RFC 1123 and RFC 5321.
    let labels = |inner: &str| {
        let label = format!("[a-zA-Z0-9]([a-zA-Z0-9-]{inner}[a-zA-Z0-9])?");
        format!(r"{label}(\.{label})*")
    };
    let atom = r"[\w!#$%&'*+/=?^`{|}~-]+";
    [
        ("date-time", format!("{date}[tT]{time}")),
        ("date", date.to_owned()),
        ("time", time),
        ("duration", format!(r"P({days}({hours})?|{hours}|\d+W)")),
        (
            "email",
            format!(r"{atom}(\.{atom})*@({}|\[{ipv4}\])", labels("*")),
        ),
        ("hostname", labels("{0,61}")),
        ("ipv4", ipv4),
        ("ipv6", ipv6),
        ("uuid", format!("{hex}{{8}}(-{hex}{{4}}){{3}}-{hex}{{12}}")),
        (
            "uri",
            format!(r"[a-zA-Z][a-zA-Z0-9+.-]*:{hierarchy}(\?{query}*)?(#{query}*)?"),
        ),
    ]
}

/// An address has eight groups, or at most seven around a `::`. The last two may be written as an
/// IPv4 address.
fn ipv6(group: &str, ipv4: &str) -> String {
    let groups = |count: usize| match count {
        0 => String::new(),
        1 => group.to_owned(),
        count => format!("({group}:){{{}}}({group}:{group}|{ipv4})", count - 2),
    };
    let shortened = (0..8).map(|after| match 7 - after {
        0 => format!("::{}", groups(after)),
        before => format!(
            "({group}(:{group}){{0,{}}})?::{}",
            before - 1,
            groups(after)
        ),
    });
    Vec::from_iter(shortened.chain([groups(8)])).join("|")
}
