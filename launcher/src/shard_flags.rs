//! The flags that the launcher forwards to `text-generation-server`.
//!
//! `flags.json` declares them for both programs, and `flags.py` beside it describes the keys.
//! A flag that was not given is not forwarded, so the shard applies its default.

use std::num::NonZeroU32;
use std::sync::LazyLock;

use anyhow::{Result, bail, ensure};
use clap::builder::PossibleValue;
use clap::{Arg, ArgAction, ArgMatches, Command};
use serde::Deserialize;

static FLAGS: LazyLock<Vec<Flag>> = LazyLock::new(|| {
    let json = include_str!("../../server/text_generation_server/utils/flags.json");
    serde_json::from_str(json).expect("flags.json is valid")
});

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Flag {
    pub name: String,
    heading: String,
    value_name: String,
    help: String,
    default: Option<String>,
    r#type: ValueType,
    max: Option<f64>,
    allows_zero: bool,
    choices: Vec<String>,
    unsupported: Vec<String>,
    pub download: bool,
    needs_cuda: bool,
    cuda_choices: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum ValueType {
    #[default]
    String,
    Count,
    Number,
    Sizes,
}

impl Flag {
    /// Every parser returns a `String`, since the value is only passed on.
    fn to_arg(&'static self) -> Arg {
        let variable: &str = self.name.to_uppercase().replace('-', "_").leak();
        let arg = Arg::new(self.name.as_str())
            .long(self.name.as_str())
            .env(variable)
            .help_heading(self.heading.as_str())
            .value_name(self.value_name.as_str())
            .help(match &self.default {
                Some(default) => format!("{} [default: {default}]", self.help),
                None => self.help.clone(),
            });
        match self.r#type {
            ValueType::String if self.choices.is_empty() => arg,
            ValueType::String => {
                let values = self.choices.iter().chain(&self.unsupported).map(|value| {
                    PossibleValue::new(value.as_str()).hide(self.unsupported.contains(value))
                });
                arg.value_parser(values.collect::<Vec<_>>())
            }
            ValueType::Count => {
                arg.value_parser(|text: &str| text.parse().map(|n: NonZeroU32| n.to_string()))
            }
            ValueType::Number => arg.value_parser(|text: &str| self.parse_number(text)),
            ValueType::Sizes => (arg.action(ArgAction::Append).value_delimiter(','))
                .value_parser(|text: &str| text.parse().map(|n: u32| n.to_string())),
        }
    }

    fn parse_number(&self, text: &str) -> Result<String, String> {
        let zero = if self.allows_zero { "0 or " } else { "" };
        match (text.parse::<f64>(), self.max) {
            (Ok(x), max) if 0.0 < x && x <= max.unwrap_or(f64::MAX) => Ok(x.to_string()),
            (Ok(0.0), _) if self.allows_zero => Ok("0".into()),
            (_, Some(max)) => Err(format!("give {zero}a number above 0 and at most {max}")),
            (_, None) => Err(format!("give {zero}a finite number above 0")),
        }
    }
}

/// The flags that were given, and their values.
pub struct ShardFlags(pub Vec<(&'static Flag, String)>);

impl ShardFlags {
    /// The backend that was asked for.
    fn backend(&self) -> Option<&str> {
        let (_, backend) = self.0.iter().find(|(flag, _)| flag.name == "backend")?;
        Some(backend)
    }

    /// The backend that was asked for, unless it is `cuda`.
    pub fn non_cuda_backend(&self) -> Option<&str> {
        self.backend().filter(|&backend| backend != "cuda")
    }

    /// Refuses now what the shard would refuse only after the download.
    pub fn check(&self) -> Result<()> {
        for (flag, value) in &self.0 {
            let name = &flag.name;
            ensure!(
                !flag.unsupported.contains(value),
                "--{name} {value} is not supported. Leave the flag out, since a checkpoint's \
                 format is detected, or give one of {}",
                flag.choices.join(", ")
            );
            if let ValueType::Sizes = flag.r#type {
                ensure!(
                    value == "0" || value.split(',').all(|size| size != "0"),
                    "--{name} lists 0, which turns graphs off, beside other sizes. \
                     Give 0 alone, or leave it out"
                );
            }
            let needs_cuda = flag.needs_cuda || flag.cuda_choices.contains(value);
            ensure!(
                needs_cuda || flag.cuda_choices.is_empty() || self.backend() != Some("cuda"),
                "--{name} {value} needs --backend cpu, not --backend cuda. On a GPU give {}",
                flag.cuda_choices.join(" or ")
            );
            if let Some(backend) = self.non_cuda_backend().filter(|_| needs_cuda) {
                bail!(
                    "--{name} {value} needs --backend cuda, not --backend {backend}. \
                     Leave one of them out"
                );
            }
        }
        Ok(())
    }
}

impl clap::Args for ShardFlags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(Flag::to_arg))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for ShardFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FLAGS.iter().filter_map(|flag| {
            let values: Vec<String> = matches.get_many(&flag.name)?.cloned().collect();
            Some((flag, values.join(",")))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
