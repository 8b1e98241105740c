//! The dependencies between the modules of one crate, read from its source.
//!
//! A module counts together with the modules inside it, so edges join siblings, at every depth.
//! A name counts for the module that defines it, however it is imported or exported again.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use syn::punctuated::Punctuated;
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Item, ItemMod, ItemUse, Macro, Token, UseTree, Visibility};

use crate::graph::Graph;

type Segments = Vec<String>;

/// More steps than any chain of re-exports has. Glob imports may import each other without end.
const MAX_STEPS: usize = 8;

#[derive(Default)]
struct Module {
    /// The names of the items that the module defines.
    items: Vec<String>,
    /// The path behind each name that the module imports.
    imports: BTreeMap<String, Segments>,
    /// The modules from which this one imports everything.
    globs: Vec<Segments>,
    /// Every path in the module's text.
    paths: Vec<Segments>,
}

/// A crate's modules, by their paths from its root.
#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

/// The graph of the crate whose root file is `root`, without its unit tests.
pub fn graph(root: &Path) -> Graph {
    let mut source = Crate::default();
    source.load(Vec::new(), root.parent().unwrap(), &parse(root));

    let mut graph = Graph::default();
    for (user, module) in &source.0 {
        for path in &module.paths {
            let Some(owner) = source.resolve(user, path, MAX_STEPS) else { continue };
            if let Some(depth) = user.iter().zip(&owner).position(|(left, right)| left != right) {
                let reason = format!("{} uses {}", user.join("::"), path.join("::"));
                graph.add_edge(&user[..=depth].join("::"), &owner[..=depth].join("::"), &reason);
            }
        }
    }
    graph
}

fn parse(file: &Path) -> Vec<Item> {
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
    syn::parse_file(&text).unwrap_or_else(|error| panic!("{file:?}: {error}")).items
}

/// Whether a module is a unit test, or a file that belongs to another crate.
fn is_left_out(attribute: &Attribute) -> bool {
    let is_test = attribute.parse_args::<syn::Ident>().is_ok_and(|condition| condition == "test");
    attribute.path().is_ident("path") || attribute.path().is_ident("cfg") && is_test
}

fn child(parent: &[String], name: &str) -> Segments {
    [parent, &[name.to_owned()]].concat()
}

impl Crate {
    /// Adds the module at `path` and its children, whose files are in `directory`.
    fn load(&mut self, path: Segments, directory: &Path, items: &[Item]) {
        let mut module = Module::default();
        for item in items {
            module.items.extend(name_of(item));
            module.visit_item(item);
            let Item::Mod(inner) = item else { continue };
            if inner.attrs.iter().any(is_left_out) {
                continue;
            }
            let name = inner.ident.to_string();
            let inner_directory = directory.join(&name);
            let file = inner_directory.with_extension("rs");
            let inner_items = match &inner.content {
                Some((_, items)) => items,
                None if file.exists() => &parse(&file),
                None => &parse(&inner_directory.join("mod.rs")),
            };
            self.load(child(&path, &name), &inner_directory, inner_items);
        }
        self.0.insert(path, module);
    }

    /// The module that defines what `path` means in `scope`. `None` for a name of another crate.
    fn resolve(&self, scope: &[String], path: &[String], steps: usize) -> Option<Segments> {
        let Some((name, rest)) = path.split_first() else { return Some(scope.to_vec()) };
        let inner = child(scope, name);
        let module = self.0.get(scope)?;
        match name.as_str() {
            "crate" => self.resolve(&[], rest, steps),
            "self" => self.resolve(scope, rest, steps),
            "super" => self.resolve(scope.split_last()?.1, rest, steps),
            _ if self.0.contains_key(&inner) => self.resolve(&inner, rest, steps),
            _ if module.items.contains(name) => Some(scope.to_vec()),
            _ => {
                let steps = steps.checked_sub(1)?;
                if let Some(import) = module.imports.get(name) {
                    return self.resolve(scope, &[import, rest].concat(), steps);
                }
                let mut globs = module.globs.iter();
                globs.find_map(|glob| self.resolve(scope, &[glob, path].concat(), steps))
            }
        }
    }
}

fn name_of(item: &Item) -> Option<String> {
    let ident = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        _ => return None,
    };
    Some(ident.to_string())
}

impl Module {
    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let (original, name) = match tree {
            UseTree::Path(path) => {
                return self.import(&child(prefix, &path.ident.to_string()), &path.tree);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.import(prefix, tree);
                }
                return;
            }
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Name(leaf) => (&leaf.ident, &leaf.ident),
            UseTree::Rename(leaf) => (&leaf.ident, &leaf.rename),
        };
        let path = child(prefix, &original.to_string());
        let name = if name == "self" { prefix[prefix.len() - 1].clone() } else { name.to_string() };
        self.paths.push(path.clone());
        self.imports.insert(name, path);
    }
}

impl Visit<'_> for Module {
    fn visit_item_use(&mut self, item: &ItemUse) {
        self.import(&[], &item.tree);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A path of one segment may be a variable. If it is not, an import has named it already.
        if path.segments.len() > 1 {
            self.paths.push(path.segments.iter().map(|it| it.ident.to_string()).collect());
        }
        visit::visit_path(self, path);
    }

    /// Looks into the macros that take expressions, as `format!` and `vec!` do.
    fn visit_macro(&mut self, call: &Macro) {
        let arguments = call.parse_body_with(Punctuated::<Expr, Token![,]>::parse_terminated);
        for argument in arguments.iter().flatten() {
            self.visit_expr(argument);
        }
        self.visit_path(&call.path);
    }

    /// An inner module is loaded by itself.
    fn visit_item_mod(&mut self, _: &ItemMod) {}

    /// `pub(in path)` is no dependency.
    fn visit_visibility(&mut self, _: &Visibility) {}
}
