//! Lists whose members come in any order, each at most once.
//!
//! llguidance's rules can have a 64-bit parameter. From the lowest bit up, it holds:
//!
//! 1. If the list's length has bounds, the number of members so far that are not required.
//! 2. A bit for each required member that has come.
//! 3. If those bits run out, a count of the other required members, which must keep their order.
//! 4. A bit for each optional member that has come. If those run out, the others may repeat.

use std::ops::Range;

use super::{LarkBuilder, literal};
use crate::grammar::schema::Count;
use crate::telemetry::warn_once;

const NUM_BITS: usize = 64;

pub(super) struct Members {
    pub required: Vec<String>,
    pub optional: Vec<String>,
    /// These may come any number of times.
    pub repeatable: Vec<String>,
    pub count: Count,
}

/// The bits of the parameter, as the module's comment lists them.
struct Layout {
    counter: Range<usize>,
    required: Range<usize>,
    in_order: Range<usize>,
    optional: Range<usize>,
}

impl Layout {
    fn new(members: &Members, max_counter: usize) -> Self {
        let width = |max: usize| (usize::BITS - max.leading_zeros()) as usize;
        let counter = 0..width(max_counter);
        let (free, num_required) = (NUM_BITS - counter.end, members.required.len());
        let in_order = if num_required > free {
            width(num_required)
        } else {
            0
        };
        let required = counter.end..counter.end + num_required.min(free - in_order);
        let in_order = required.end..required.end + in_order;
        let optional = in_order.end..(in_order.end + members.optional.len()).min(NUM_BITS);
        Self {
            counter,
            required,
            in_order,
            optional,
        }
    }
}

fn field(bits: &Range<usize>) -> String {
    format!("[{}:{}]", bits.start, bits.end)
}

/// An alternative of a rule that applies if all the conditions hold.
fn when(expression: String, conditions: impl IntoIterator<Item = String>) -> String {
    match (conditions.into_iter()).reduce(|all, condition| format!("and({all}, {condition})")) {
        Some(condition) => format!("{expression} %if {condition}"),
        None => expression,
    }
}

impl LarkBuilder {
    /// A rule for zero or more members in any order. Each is a Lark expression with whether it is
    /// required, and comes at most once. `other` may come any number of times. `separator` may be
    /// empty. No text may match two members, or a member and `other`.
    pub fn any_order(
        &mut self,
        members: &[(String, bool)],
        other: Option<&str>,
        separator: &str,
    ) -> String {
        let mut rules = |is_required| {
            let members = members.iter().filter(|member| member.1 == is_required);
            Vec::from_iter(members.map(|(member, _)| self.rule(member.clone())))
        };
        let members = Members {
            required: rules(true),
            optional: rules(false),
            repeatable: Vec::from_iter(other.map(|other| self.rule(other.to_owned()))),
            count: Count::default(),
        };
        let empty = members.required.is_empty().then(|| literal(""));
        let separator = match separator.trim() {
            "" => String::new(),
            separator => self.rule(separator.to_owned()),
        };
        let list = self.nonempty_list(members, &separator);
        self.rule(Vec::from_iter(list.into_iter().chain(empty)).join(" | "))
    }

    /// A rule for one or more members, or `None` if there can be none. The members and the
    /// separator are rules, and some list must fit the count.
    pub(super) fn nonempty_list(
        &mut self,
        mut members: Members,
        separator: &str,
    ) -> Option<String> {
        let num_required = members.required.len();
        let mut count = members.count.after(num_required);
        if count.max == Some(0) {
            (members.optional, members.repeatable, count.max) = (Vec::new(), Vec::new(), None);
        }
        if num_required == 0 && count.min == 1 {
            count.min = 0;
        }
        let layout = Layout::new(&members, count.max.unwrap_or(count.min));
        if !layout.in_order.is_empty() || layout.optional.len() < members.optional.len() {
            warn_once(format!(
                "An object has more than {NUM_BITS} properties, so some optional ones may repeat, \
                 and some required ones must keep their order"
            ));
        }
        members
            .repeatable
            .extend(members.optional.drain(layout.optional.len()..));
        let repeatable =
            (!members.repeatable.is_empty()).then(|| self.rule(members.repeatable.join(" | ")));
        let is_counted = !layout.counter.is_empty();
        if layout.optional.end == 0 {
            return repeatable.map(|member| self.rule(format!("{member} ({separator} {member})*")));
        }

        // `rest` is what may follow a member. Each of its branches takes a separator only if a
        // member can follow that.
        let rest = self.declare();
        let once = |members: &[String], bits: &Range<usize>| {
            let once =
                |(member, bit)| format!("{member} {rest}::set_bit({bit}) %if bit_clear({bit})");
            Vec::from_iter(members.iter().zip(bits.clone()).map(once))
        };
        let counter = field(&layout.counter);
        let room = count.max.map(|max| format!("lt({counter}, {max})"));
        let (first_count, next_count) = match is_counted {
            true => (1, format!("incr({counter})")),
            false => (0, "_".to_owned()),
        };
        let mut ends =
            Vec::from_iter((count.min > 0).then(|| format!("ge({counter}, {})", count.min)));
        let (mut firsts, mut nexts) = (Vec::new(), Vec::new());

        if num_required > 0 {
            let mut options = once(&members.required, &layout.required);
            let mut is_complete = format!("is_ones({})", field(&layout.required));
            if let in_order @ [_, ..] = &members.required[layout.required.len()..] {
                let position = field(&layout.in_order);
                options.extend(in_order.iter().enumerate().map(|(index, member)| {
                    format!("{member} {rest}::incr({position}) %if eq({position}, {index})")
                }));
                is_complete = format!("and({is_complete}, eq({position}, {}))", in_order.len());
            }
            let required = self.parametric_rule(&options);
            firsts.push(format!("{required}::0"));
            nexts.push(format!("{separator} {required}::_ %if not({is_complete})"));
            ends.push(is_complete);
        }
        if !members.optional.is_empty() {
            let optional = self.parametric_rule(&once(&members.optional, &layout.optional));
            let remains = format!("not(is_ones({}))", field(&layout.optional));
            firsts.push(format!("{optional}::{first_count}"));
            let next = format!("{separator} {optional}::{next_count}");
            nexts.push(when(next, room.clone().into_iter().chain([remains])));
        }
        nexts.push(when(literal(""), ends));
        if let Some(member) = repeatable {
            firsts.push(format!("{member} {rest}::{first_count}"));
            if is_counted {
                nexts.push(when(
                    format!("{separator} {member} {rest}::{next_count}"),
                    room,
                ));
            } else {
                // The parser's work for each member is constant in a repetition, but grows with
                // the list in a recursion like the one above.
                let run = self.rule(format!("({separator} {member})*"));
                nexts = vec![format!("{run} {}::_", self.parametric_rule(&nexts))];
            }
        }
        self.define(rest, "::_", &nexts.join(" | "));
        (!firsts.is_empty()).then(|| self.rule(firsts.join(" | ")))
    }

    fn parametric_rule(&mut self, options: &[String]) -> String {
        let rule = self.declare();
        self.define(rule, "::_", &options.join(" | "));
        rule.to_string()
    }
}
