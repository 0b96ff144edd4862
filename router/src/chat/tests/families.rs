//! Small templates, each of which imitates one way of writing calls.

pub struct Family {
    pub name: &'static str,
    /// Jinja for the assistant's turn `m` after its header, up to the end of the turn.
    pub turn: &'static str,
    /// The texts that a real tokenizer may have as added tokens.
    pub markers: &'static [&'static str],
}

pub const END: &str = "<|end|>";
pub const HEADER: &str = "<|assistant|>";

impl Family {
    /// `THOUGHT` and `CALLS…END` in `turn` stand for the usual thought, and a loop over the calls.
    pub fn template(&self) -> String {
        let thought = "{% if m.thinking %}<think>\n{{ m.thinking }}\n</think>\n\n{% endif %}";
        let turn = (self.turn.replace("THOUGHT", thought))
            .replace(
                "CALLS",
                "{% for call in m.tool_calls %}{% set f = call.function %}",
            )
            .replace("FIELDS", "{% for k, v in f.arguments | items %}")
            .replace("END", "{% endfor %}")
            // Jinja drops a line break after a block.
            .replace("%}\n", "%}{{ '\\n' }}");
        format!(
            "{{% macro gemma(v) %}}{GEMMA_VALUE}{{% endmacro %}}{{{{ tools | tojson }}}}\
             {{% for m in messages %}}<|{{{{ m.role }}}}|>\
             {{% if m.role == 'assistant' %}}{turn}{{% else %}}{{{{ m.content }}}}{{% endif %}}{END}\
             {{% endfor %}}{{% if add_generation_prompt %}}{HEADER}{{% endif %}}"
        )
    }
}

const GEMMA_VALUE: &str = "{% if v is string %}<|q|>{{ v }}<|q|>\
    {% elif v is mapping %}{{ '{' }}{% for k, w in v | items %}{{ k }}:{{ gemma(w) }}\
    {{ ',' if not loop.last }}{% endfor %}}\
    {% elif v is sequence %}[{% for w in v %}{{ gemma(w) }}{{ ',' if not loop.last }}{% endfor %}]\
    {% else %}{{ v | tojson }}{% endif %}";

pub const TAGGED_JSON: Family = Family {
    name: "JSON in tags",
    turn: "THOUGHT{{ m.content }}CALLS\n<call>\n{{ f | tojson }}\n</call>END",
    markers: &["<think>", "</think>", "<call>", "</call>"],
};

pub const BARE_JSON: Family = Family {
    name: "bare JSON",
    turn: "THOUGHT{{ m.content }}CALLS{\"name\": \"{{ f.name }}\", \
           \"parameters\": {{ f.arguments | tojson }}}END",
    markers: &["<think>", "</think>"],
};

pub const TAGGED_FIELDS: Family = Family {
    name: "tagged arguments on lines of their own",
    turn: "THOUGHT{{ m.content }}CALLS\n<call>\n<function={{ f.name }}>FIELDS\n<parameter={{ k }}>\n\
           {{ v if v is string else v | tojson }}\n</parameter>END\n</function>\n</call>END",
    markers: &["<think>", "</think>", "<call>", "</call>"],
};

pub const FAMILIES: [Family; 11] = [
    TAGGED_JSON,
    BARE_JSON,
    TAGGED_FIELDS,
    Family {
        name: "a JSON list with ids",
        turn: "THOUGHT{{ m.content }}{% if m.tool_calls %}[TOOL][CALLS{{ (f | tojson)[:-1] }}, \
               \"id\": \"{{ call.id }}\"}{{ ', ' if not loop.last }}END]{% endif %}",
        markers: &["<think>", "</think>", "[TOOL]"],
    },
    Family {
        name: "a name and an index, then JSON",
        turn: "THOUGHT{{ m.content }}CALLS[TOOL]f.{{ f.name }}:{{ loop.index0 }}[ARGS]\
               {{ f.arguments | tojson }}END",
        markers: &["[TOOL]", "[ARGS]"],
    },
    Family {
        name: "arguments as a string of JSON, and only without content",
        turn: "THOUGHT{% if m.content is none %}CALLS<|call|>{{ f.name + '\\n```json\\n' + f.arguments }}\
               \n```<|done|>END{% else %}{{ m.content }}{% endif %}",
        markers: &["<|call|>", "<|done|>"],
    },
    Family {
        name: "a bare name, then tags for key and value",
        turn: "<think>{{ m.thinking }}</think>{{ m.content }}CALLS<call>{{ f.name }}FIELDS\
               <key>{{ k }}</key><value>{{ v }}</value>END</call>END",
        markers: &[
            "<think>", "</think>", "<call>", "</call>", "<key>", "</key>", "<value>", "</value>",
        ],
    },
    Family {
        name: "tags that have a token inside and name the type",
        turn: "THOUGHT{{ m.content }}CALLS\n<｜invoke｜ name=\"{{ f.name }}\">FIELDS\n\
               <｜field｜ name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">\
               {{ v if v is string else v | tojson }}</｜field｜>END\n</｜invoke｜>END",
        markers: &["｜invoke｜", "｜field｜"],
    },
    Family {
        name: "Python",
        turn: "THOUGHT{{ m.content }}{% if m.tool_calls %}<|call|>[CALLS{{ f.name }}(FIELDS\
               {{ k }}={{ ([v] | string)[1:-1] }}{{ ', ' if not loop.last }}END)\
               {{ ', ' if not loop.last }}END]<|done|>{% endif %}",
        markers: &["<|call|>", "<|done|>"],
    },
    Family {
        name: "a quote token, and thoughts only before calls",
        turn: "{% if m.thinking and m.tool_calls %}<|channel>thought\n{{ m.thinking }}\n<channel|>{% endif %}\
               {{ m.content }}CALLS<|call>call:{{ f.name }}{{ gemma(f.arguments) }}<call|>END",
        markers: &["<|channel>", "<channel|>", "<|call>", "<call|>", "<|q|>"],
    },
    Family {
        name: "a message for each part",
        turn: "{% if m.thinking %} to=self<|body|>{{ m.thinking }}<|more|><|assistant|>{% endif %}\
               {% if m.content %} to=user<|body|>{{ m.content }}{% endif %}CALLS\
               {{ '<|more|><|assistant|>' if m.content or not loop.first }} to=f.{{ f.name }}<|body|>\
               {{ f.arguments | tojson }}END",
        markers: &["<|body|>", "<|more|>", HEADER],
    },
];
