//! The manual page and completions, both made from the definition of the command line.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use turnstile_sys::Context;

use crate::cli::{Cli, DETAILS};
use crate::failure::Failure;
use crate::output::print;

/// The columns that are left of 80 beside the page's margin.
const HELP_COLUMNS: usize = 72;

pub fn print_page() -> Result<u8, Failure> {
    print(page().context("make the page")?)
}

fn page() -> io::Result<Vec<u8>> {
    let mut page = Vec::new();
    let command = Cli::command();
    let man = Man::new(command.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    // The details are tables, which roff would run together.
    writeln!(page, ".SH DETAILS\n{}", verbatim(DETAILS))?;
    writeln!(page, ".SH SUBCOMMANDS")?;
    for subcommand in command.get_subcommands() {
        let name = format!("turnstile {}", subcommand.get_name());
        let help = subcommand.clone().bin_name(&name).term_width(HELP_COLUMNS).render_long_help();
        writeln!(page, ".SS {name}\n{}", verbatim(&help.to_string()))?;
    }
    Ok(page)
}

fn verbatim(text: &str) -> String {
    let escaped = text.trim_end().replace('\\', "\\e").replace('-', "\\-");
    // A line that starts with a dot or a quote would be a request.
    format!(".nf\n\\&{}\n.fi", escaped.replace('\n', "\n\\&"))
}

pub fn print_completions(shell: Shell) -> Result<u8, Failure> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "turnstile", &mut script);
    print(script)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_page_has_the_subcommands_flags_and_names_no_other_page() {
        let page = String::from_utf8(super::page().unwrap()).unwrap();
        assert!(page.contains(".SS turnstile pool") && page.contains(r"\-\-generic"));
        assert!(!page.contains("(1)"));
    }
}
