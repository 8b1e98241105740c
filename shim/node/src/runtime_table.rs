//! Adds the runtime's table to the text of a containerd configuration, and takes it out again.
//!
//! The table is appended as text, because a TOML editor does not keep every byte of the rest.

use anyhow::{Context, Result, bail, ensure};
use toml_edit::{DocumentMut, Item, TableLike};

/// The runtime as an operator would add it by hand.
const TEMPLATE: &str = include_str!("../../deploy/containerd.toml");
const HANDLER: &str = "turnstile";
const NEW_FILE: &str = "# turnstile-node made this file.\nversion = 2\n";
const BEGIN: &str = "\n# turnstile-node added the next table, and will remove it.\n";

pub struct ConfigFile {
    text: String,
    document: DocumentMut,
    version: i64,
}

/// The text for a node that has no configuration. Every containerd reads version 2.
pub fn new_file(shim: &str) -> Result<String> {
    ConfigFile::parse(NEW_FILE.into(), None)?.with_runtime(shim)
}

impl ConfigFile {
    /// An imported file that states no version has that of `root`.
    pub fn parse(text: String, root: Option<&Self>) -> Result<Self> {
        let document: DocumentMut = text.parse()?;
        let stated = document.get("version").and_then(Item::as_integer);
        let Some(version @ 2..) = stated.or(root.map(|root| root.version)) else {
            bail!("this is version 1 of containerd's format; convert it to version 2 or 3");
        };
        Ok(Self { text, document, version })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn imports(&self) -> impl Iterator<Item = &str> {
        let imports = self.document.get("imports").and_then(Item::as_array);
        imports.into_iter().flatten().filter_map(|import| import.as_str())
    }

    pub fn configures_cri(&self) -> bool {
        self.cri().is_some()
    }

    /// Whether the file has Turnstile's runtime, with this shim.
    pub fn has_runtime_of(&self, shim: &str) -> bool {
        self.runtime().and_then(|table| table.get("runtime_type")?.as_str()) == Some(shim)
    }

    pub fn with_runtime(&self, shim: &str) -> Result<String> {
        ensure!(
            self.runtime().is_none(),
            "the runtime `{HANDLER}` is of another installation of Turnstile; remove that first"
        );
        let mut text = self.text.clone();
        // containerd 1 forgets its built-in runtime as soon as a file names another.
        if self.version == 2 && self.runtimes().is_none() {
            text += &self.runc_block();
        }
        text += &self.runtime_block(shim)?;
        text.parse::<DocumentMut>().context("an inline table leaves no room for the runtime")?;
        Ok(text)
    }

    /// The text without what [`with_runtime`](Self::with_runtime) added, or `None` if that leaves
    /// nothing of a [`new_file`].
    pub fn without_runtime(&self) -> Result<Option<String>> {
        let shim = self.runtime().and_then(|table| table.get("runtime_type")?.as_str());
        let block = self.runtime_block(shim.unwrap_or_default())?;
        let mut rest = Self::parse(cut(&self.text, &block), Some(self))?;
        // Somebody has edited the table, or a tool has written the file anew.
        if rest.runtime().is_some() {
            let mut document = self.document.clone();
            let runtimes = &mut document["plugins"][self.plugin()]["containerd"]["runtimes"];
            runtimes.as_table_like_mut().context("`runtimes` is no table")?.remove(HANDLER);
            rest = Self::parse(document.to_string(), Some(self))?;
        }
        // With another runtime that was added since, runc must stay.
        let has_one_runtime = rest.runtimes().is_some_and(|runtimes| runtimes.len() == 1);
        let text = if has_one_runtime { cut(&rest.text, &self.runc_block()) } else { rest.text };
        Ok(if text == NEW_FILE { None } else { Some(text) })
    }

    fn plugin(&self) -> &'static str {
        if self.version == 2 { "io.containerd.grpc.v1.cri" } else { "io.containerd.cri.v1.runtime" }
    }

    fn cri(&self) -> Option<&Item> {
        self.document.get("plugins")?.get(self.plugin())
    }

    fn runtimes(&self) -> Option<&dyn TableLike> {
        self.cri()?.get("containerd")?.get("runtimes")?.as_table_like()
    }

    fn runtime(&self) -> Option<&dyn TableLike> {
        self.runtimes()?.get(HANDLER)?.as_table_like()
    }

    fn header(&self, handler: &str) -> String {
        format!("{BEGIN}[plugins.\"{}\".containerd.runtimes.{handler}]\n", self.plugin())
    }

    fn runc_block(&self) -> String {
        self.header("runc") + "runtime_type = \"io.containerd.runc.v2\"\n"
    }

    fn runtime_block(&self, shim: &str) -> Result<String> {
        let template = Self::parse(TEMPLATE.into(), None)?;
        // The type may be the shim's path. Debian's containerd 1.6 ignores `runtime_path`.
        let mut block = self.header(HANDLER) + &format!("runtime_type = \"{shim}\"\n");
        for (key, value) in template.runtime().context("containerd.toml has no runtime")?.iter() {
            if key != "runtime_type" {
                block += &format!("{key} = {}\n", value.to_string().trim());
            }
        }
        Ok(block)
    }
}

/// Takes the table `block` out of `text`, unless it has been changed or has gained keys.
fn cut(text: &str, block: &str) -> String {
    let Some((before, after)) = text.split_once(block) else { return text.into() };
    let mut lines = after.lines().map(str::trim);
    let next = lines.find(|line| !line.is_empty() && !line.starts_with('#'));
    if next.is_some_and(|line| !line.starts_with('[')) {
        return text.into();
    }
    let joins_lines = !before.ends_with('\n') && !after.is_empty() && !after.starts_with('\n');
    [before, after].join(if joins_lines { "\n" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    const RUNTIMES: &str = "plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes";

    fn parse(text: &str) -> ConfigFile {
        ConfigFile::parse(text.into(), None).unwrap()
    }

    fn add(text: &str) -> String {
        parse(text).with_runtime("/shim").unwrap()
    }

    fn remove(text: &str) -> String {
        parse(text).without_runtime().unwrap().unwrap()
    }

    #[test]
    fn removal_restores_every_byte() {
        let with_runc =
            format!("version = 2\n[{RUNTIMES}.runc]\n  a = 1 # why\n\n\n[debug]\n# end");
        for text in ["version = 2", "version=3\r\nimports = [ 'a' ]\r\n", &with_runc] {
            let added = add(text);
            assert!(parse(&added).has_runtime_of("/shim"), "{added}");
            assert!(added.contains("\npod_annotations = [\"io.turnstile.*\"]\n"), "{added}");
            assert_eq!(remove(&added), text);
        }
        assert!(add("version = 3").contains("io.containerd.cri.v1.runtime"));
    }

    #[test]
    fn a_file_that_was_missing_goes_unless_it_has_been_added_to() {
        let text = new_file("/shim").unwrap();
        assert_eq!(parse(&text).without_runtime().unwrap(), None);
        assert_eq!(remove(&(text + "[debug]\n")), format!("{NEW_FILE}[debug]\n"));
    }

    #[test]
    fn later_edits_are_kept() {
        let edited = format!("oom_score = 1\n{}[debug]\n", add("version = 2"));
        assert_eq!(remove(&edited), "oom_score = 1\nversion = 2\n[debug]\n");

        let rest = parse(&remove(&format!("{}[{RUNTIMES}.other]\n", add("version = 2"))));
        let handlers: Vec<_> = rest.runtimes().unwrap().iter().map(|(name, _)| name).collect();
        assert_eq!(handlers, ["runc", "other"]);
    }

    #[test]
    fn a_table_that_was_edited_goes_whole() {
        let added = add("version = 3\n");
        for edited in [added.clone() + "snapshotter = 'a'\n", added.replace(BEGIN, "\n")] {
            assert_eq!(remove(&edited), "version = 3\n");
        }
    }

    #[test]
    fn what_cannot_be_edited_is_refused() {
        let error = |text: &str| {
            let file = ConfigFile::parse(text.into(), None);
            file.and_then(|file| file.with_runtime("/shim")).unwrap_err().to_string()
        };
        assert!(error("[plugins.cri]").contains("version 1"));
        assert!(error(TEMPLATE).contains("another installation"));
        assert!(error("version = 2\nplugins = {}").contains("inline table"));
    }
}
