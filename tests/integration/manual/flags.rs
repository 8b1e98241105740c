//! Every `turnstile` command line uses only subcommands and flags that `--help` lists. That holds
//! for blocks that are not run, and for commands within a sentence.

use std::collections::HashMap;
use std::process::Command;

use pulldown_cmark::Event;
use turnstile_lab::Process;

use crate::assert_no_faults;
use crate::page::Page;

/// With one of these flags, the command takes Firecracker's flags instead of its own.
const FIRECRACKER_FLAGS: [&str; 3] = ["--api-sock", "--config-file", "--no-api"];

/// Words that end a command's arguments.
const OPERATORS: [&str; 8] = ["|", "||", "&", "&&", ";", "<", ">", ">>"];

/// Words that may stand before a command's name.
const PREFIXES: [&str; 4] = ["sudo", "exec", "time", "do"];

/// What one `--help` lists.
#[derive(Default)]
struct Help {
    flags: Vec<String>,
    subcommands: Vec<String>,
    takes_arguments: bool,
}

impl Help {
    fn ask(words: &[String]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_turnstile"));
        let text = Process::run(command.args(words).arg("--help")).assert_code(0).stdout;
        let mut help = Self::default();
        let mut section = "";
        for line in text.lines() {
            let indent = line.len() - line.trim_start().len();
            let names = line.split([' ', ',']).filter(|name| !name.is_empty()).map(String::from);
            match (indent, section) {
                (0, _) if !line.is_empty() => section = line,
                (2, "Commands:" | "Subcommands:") => help.subcommands.extend(names.take(1)),
                (2, "Arguments:") => help.takes_arguments = true,
                (2 | 6, _) => help.flags.extend(names.take_while(|name| name.starts_with('-'))),
                _ => {}
            }
        }
        help
    }
}

#[derive(Default)]
struct Checker {
    /// By the words before `--help`.
    helps: HashMap<Vec<String>, Help>,
}

impl Checker {
    fn help(&mut self, words: &[String]) -> &Help {
        self.helps.entry(words.to_vec()).or_insert_with(|| Help::ask(words))
    }

    /// The first of these arguments of `turnstile` that it does not know.
    fn unknown(&mut self, arguments: &[String]) -> Option<String> {
        // What follows `--` is the guest's.
        let mut rest = arguments.split(|word| word == "--").next().unwrap();
        let mut path = Vec::new();
        while let [word, others @ ..] = rest
            && !word.starts_with('-')
        {
            let help = self.help(&path);
            if help.subcommands.contains(word) {
                path.push(word.clone());
                rest = others;
            } else if path.is_empty() || !help.takes_arguments {
                return Some(word.clone());
            } else {
                break;
            }
        }
        if rest.iter().any(|word| FIRECRACKER_FLAGS.contains(&word.as_str())) {
            path.push("--no-api".into());
        }
        let known = &self.help(&path).flags;
        let flags = rest.iter().filter(|word| word.starts_with('-'));
        let mut names = flags.map(|flag| flag.split('=').next().unwrap().to_owned());
        names.find(|name| !known.contains(name))
    }

    /// The unknown words of all the `turnstile` commands in `script`.
    fn check(&mut self, script: &str) -> Vec<String> {
        invocations(script).iter().filter_map(|arguments| self.unknown(arguments)).collect()
    }
}

/// The arguments of each `turnstile` and `cargo run --` in `script`, also inside `$(...)`.
fn invocations(script: &str) -> Vec<Vec<String>> {
    let mut found = Vec::new();
    for line in script.replace("\\\n", " ").lines() {
        // A quotation that spans lines has no words that could be told apart here.
        let words = shlex::split(line)
            .unwrap_or_else(|| line.split_whitespace().map(String::from).collect());
        for command in words.split(|word| OPERATORS.contains(&word.as_str())) {
            let is_prefix =
                |word: &&String| PREFIXES.contains(&word.as_str()) || word.contains('=');
            let command = &command[command.iter().take_while(is_prefix).count()..];
            if command.first().is_some_and(|name| name.rsplit('/').next() == Some("turnstile")) {
                found.push(command[1..].to_vec());
            } else if command.starts_with(&["cargo", "run", "--"].map(String::from)) {
                found.push(command[3..].to_vec());
            }
        }
        for substitution in line.split("$(").skip(1) {
            found.extend(invocations(substitution.split(')').next().unwrap()));
        }
    }
    found
}

#[test]
fn every_turnstile_command_uses_flags_that_exist() {
    let mut checker = Checker::default();
    let mut faults = Vec::new();
    for page in Page::all() {
        let blocks = page.code_blocks().into_iter().filter(|block| block.is_shell());
        let mut scripts: Vec<_> = blocks.map(|block| (block.text, block.place)).collect();
        for (event, place) in page.events() {
            if let Event::Code(text) = event {
                scripts.push((text.into_string(), place));
            }
        }
        for (script, place) in scripts {
            for word in checker.check(&script) {
                faults.push(format!("{place}: turnstile does not know `{word}` there"));
            }
        }
    }
    assert!(checker.helps.len() > 5, "the pages' commands were not found");
    assert_no_faults(&faults);
}

#[test]
fn an_unknown_flag_or_subcommand_is_noticed() {
    let mut checker = Checker::default();
    for (script, unknown) in [
        ("echo | sudo turnstile --rootfs img \\\n --bogus=1 -- ls --all", "--bogus"),
        ("cargo run -- ps --follow", "--follow"),
        ("turnstile image push app", "push"),
        ("turnstile start", "start"),
        ("turnstile --no-api --stats", "--stats"),
        ("turnstile --enable-pci", "--enable-pci"),
        ("ls \"$(target/debug/turnstile kernel --small)\"", "--small"),
    ] {
        assert_eq!(checker.check(script), [unknown], "{script}");
    }
}
