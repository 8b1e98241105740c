//! The manual's pages, parsed. `docs/testing.md` has the rules for their code blocks.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

/// A shell block that starts so is not run. The rest of the line tells the reader what it needs.
const NEEDS_MARK: &str = "# Needs: ";

pub struct Page {
    /// The path from the top of the checkout.
    pub name: PathBuf,
    pub text: String,
}

pub struct CodeBlock {
    /// `PAGE:LINE`, for messages.
    pub place: String,
    /// What follows the opening fence. An indented block has none.
    pub language: String,
    pub text: String,
}

pub fn checkout() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

impl Page {
    /// `README.md`, `SECURITY.md` and `docs/*.md`.
    pub fn all() -> Vec<Self> {
        let mut names = vec![PathBuf::from("README.md"), PathBuf::from("SECURITY.md")];
        for entry in fs::read_dir(checkout().join("docs")).unwrap() {
            let name = Path::new("docs").join(entry.unwrap().file_name());
            if name.extension() == Some("md".as_ref()) {
                names.push(name);
            }
        }
        names.sort();
        names.into_iter().map(Self::read).collect()
    }

    pub fn read(name: PathBuf) -> Self {
        Self { text: fs::read_to_string(checkout().join(&name)).unwrap(), name }
    }

    /// Each of the parser's events, with the `PAGE:LINE` at which it starts.
    pub fn events(&self) -> impl Iterator<Item = (Event<'_>, String)> {
        let line_ends: Vec<_> = self.text.match_indices('\n').map(|(offset, _)| offset).collect();
        let parser = Parser::new_ext(&self.text, Options::ENABLE_TABLES);
        parser.into_offset_iter().map(move |(event, range)| {
            let line = line_ends.partition_point(|end| *end < range.start) + 1;
            (event, format!("{}:{line}", self.name.display()))
        })
    }

    pub fn code_blocks(&self) -> Vec<CodeBlock> {
        let mut blocks = Vec::new();
        let mut open = None;
        for (event, place) in self.events() {
            match (event, &mut open) {
                (Event::Start(Tag::CodeBlock(kind)), _) => {
                    let language = match kind {
                        CodeBlockKind::Fenced(language) => language.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                    open = Some(CodeBlock { place, language, text: String::new() });
                }
                (Event::Text(text), Some(block)) => block.text.push_str(&text),
                (Event::End(TagEnd::CodeBlock), _) => blocks.extend(open.take()),
                _ => {}
            }
        }
        blocks
    }
}

impl CodeBlock {
    pub fn is_shell(&self) -> bool {
        self.language == "sh"
    }

    /// Whether `manual-run` runs this block.
    pub fn is_run(&self) -> bool {
        self.is_shell() && !self.text.starts_with(NEEDS_MARK)
    }
}
