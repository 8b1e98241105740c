//! Orders modules for loading, from the text files that `depmod` writes.

use std::collections::HashSet;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use crate::Error;

/// A loadable module.
pub(crate) struct Module {
    /// The name as the kernel spells it, with underscores for dashes.
    pub name: String,
    pub path: PathBuf,
}

/// The dependencies among one kernel's modules.
///
/// A boot asks about a dozen of several thousand, so only their names are parsed at first.
pub(crate) struct Index<'a> {
    dir: &'a Path,
    /// Lines of `FILE: FILE...`.
    dependencies: String,
    /// Each module's name as its file spells it, and where its line starts.
    names: Vec<(String, usize)>,
    /// Lines of `softdep NAME pre: NAME... post: NAME...`.
    soft_dependencies: String,
}

#[derive(Default)]
struct Order {
    modules: Vec<Module>,
    visited: HashSet<String>,
}

impl<'a> Index<'a> {
    pub fn read(dir: &'a Path) -> Result<Self, Error> {
        let dependencies = read(dir.join("modules.dep"))?;
        let soft_dependencies = read_if_present(dir.join("modules.softdep"))?;
        let mut names = Vec::new();
        let mut start = 0;
        for line in dependencies.split_inclusive('\n') {
            if let Some((file, _)) = line.split_once(':') {
                names.push((stem(file).to_owned(), start));
            }
            start += line.len();
        }
        Ok(Self { dir, dependencies, names, soft_dependencies })
    }

    /// The loadable modules among `names` and all that they need, each after what it needs.
    pub fn load_order(&self, names: &[&str]) -> Result<Vec<Module>, Error> {
        let mut order = Order::default();
        for name in names {
            self.visit(name, &mut order)?;
        }
        Ok(order.modules)
    }

    fn visit(&self, name: &str, order: &mut Order) -> Result<(), Error> {
        let name = name.replace('-', "_");
        if !order.visited.insert(name.clone()) {
            return Ok(());
        }
        let Some((file, needed)) = self.entry(&name) else {
            log::trace!("modules.dep has no {name}: it is built in, or the kernel lacks it");
            return Ok(());
        };
        for dependency in needed.split_whitespace().rev() {
            self.visit(stem(dependency), order)?;
        }
        // ext4, for one, links to no checksum module, yet cannot mount without `crc32c`.
        for wanted in self.wanted_before(&name) {
            self.visit(wanted, order)?;
            for provider in self.providers(wanted)? {
                self.visit(&provider, order)?;
            }
        }
        let path = self.dir.join(file);
        if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            let cause = io::Error::other("modules.dep leads outside its directory");
            return Err(Error::Module { path, cause });
        }
        order.modules.push(Module { name, path });
        Ok(())
    }

    /// A module's file, and the files that it depends on.
    fn entry(&self, name: &str) -> Option<(&str, &str)> {
        let &(_, start) = self.names.iter().find(|(other, _)| same_name(other, name))?;
        self.dependencies[start..].lines().next()?.split_once(':')
    }

    fn wanted_before(&self, name: &str) -> impl Iterator<Item = &str> {
        lines_about(&self.soft_dependencies, "softdep ", name).flat_map(|rest| {
            let words = rest.split_whitespace().skip_while(|word| *word != "pre:");
            words.skip(1).take_while(|word| *word != "post:")
        })
    }

    /// The modules that answer to `alias`. Their index is large, and few boots get this far.
    fn providers(&self, alias: &str) -> Result<Vec<String>, Error> {
        let aliases = read_if_present(self.dir.join("modules.alias"))?;
        Ok(lines_about(&aliases, "alias ", alias).map(str::to_owned).collect())
    }
}

/// The modules in `dir` that drive a device with one of these modaliases.
pub(crate) fn drivers(dir: &Path, modaliases: &[&str]) -> Result<Vec<String>, Error> {
    let aliases = read_if_present(dir.join("modules.alias"))?;
    let aliases = aliases.lines().filter_map(|line| line.strip_prefix("alias ")?.split_once(' '));
    let fitting = aliases.filter(|(pattern, _)| modaliases.iter().any(|it| fits(pattern, it)));
    Ok(fitting.map(|(_, module)| module.to_owned()).collect())
}

/// The patterns of PCI and virtio drivers have no wildcard but `*`, and end in one.
fn fits(pattern: &str, modalias: &str) -> bool {
    let mut pieces = pattern.split('*');
    let Some(mut rest) = pieces.next().and_then(|first| modalias.strip_prefix(first)) else {
        return false;
    };
    for piece in pieces {
        let Some((_, after)) = rest.split_once(piece) else { return false };
        rest = after;
    }
    true
}

/// What follows `keyword` and `name` on each line that starts with them.
fn lines_about<'a>(text: &'a str, keyword: &str, name: &str) -> impl Iterator<Item = &'a str> {
    text.lines().filter_map(move |line| {
        let (subject, rest) = line.strip_prefix(keyword)?.split_once(' ')?;
        same_name(subject, name).then_some(rest)
    })
}

/// `kvm-amd`, for `kernel/arch/x86/kvm/kvm-amd.ko.xz`.
fn stem(file: &str) -> &str {
    let name = file.rsplit_once('/').map_or(file, |(_, name)| name);
    name.split_once('.').map_or(name, |(stem, _)| stem)
}

fn same_name(left: &str, right: &str) -> bool {
    let fold = |byte| if byte == b'-' { b'_' } else { byte };
    left.len() == right.len() && left.bytes().map(fold).eq(right.bytes().map(fold))
}

fn read(path: PathBuf) -> Result<String, Error> {
    fs::read_to_string(&path).map_err(|cause| Error::Index { path, cause })
}

fn read_if_present(path: PathBuf) -> Result<String, Error> {
    match read(path) {
        Err(Error::Index { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {
            Ok(String::new())
        }
        result => result,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::modules_dir;

    fn order(dir: &Path, names: &[&str]) -> Vec<String> {
        let modules = Index::read(dir).unwrap().load_order(names).unwrap();
        modules.into_iter().map(|module| module.name).collect()
    }

    #[test]
    fn dependencies_come_first_and_once() {
        let dir = modules_dir(
            "a/kvm-amd.ko.xz: b/irqbypass.ko.xz a/kvm.ko.xz\n\
             a/kvm.ko.xz: b/irqbypass.ko.xz\n\
             b/irqbypass.ko.xz:\n",
        );
        let names = ["built_in", "kvm_amd", "kvm", "kvm-amd"];
        assert_eq!(order(dir.path(), &names), ["irqbypass", "kvm", "kvm_amd"]);
    }

    #[test]
    fn soft_dependencies_are_followed_through_aliases() {
        let dir = modules_dir("ext4.ko:\ncrc32c_generic.ko:\ncrc32c-intel.ko:\nlate.ko:\nx.ko:\n");
        let write = |name, text| fs::write(dir.path().join(name), text).unwrap();
        write("modules.softdep", "# Comment\nsoftdep ext4 pre: crc32c x post: late\n");
        write("modules.alias", "alias crc32c crc32c_intel\nalias crc32c crc32c_generic\n");
        assert_eq!(order(dir.path(), &["ext4"]), ["crc32c_intel", "crc32c_generic", "x", "ext4"]);
    }

    #[test]
    fn a_cycle_ends() {
        let dir = modules_dir("a.ko: b.ko\nb.ko: a.ko\n");
        assert_eq!(order(dir.path(), &["a"]), ["b", "a"]);
    }

    #[test]
    fn a_driver_is_found_by_its_ids_or_by_the_class() {
        let nic = "pci:v00008086d000010D3sv00008086sd00000000bc02sc00i00";
        assert!(fits("pci:v00008086d000010D3sv*sd*bc*sc*i*", nic));
        assert!(fits("pci:v*d*sv*sd*bc02sc00i*", nic));
        assert!(!fits("pci:v*d*sv*sd*bc01sc08i02*", nic));
        assert!(!fits("vfio_pci:v*d*sv*sd*bc*sc*i*", nic));
    }
}
