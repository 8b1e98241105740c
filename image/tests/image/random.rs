//! Seeded sequences of layers, compared with what `umoci` makes of them.

use std::collections::BTreeMap;

use fastrand::Rng;
use turnstile_image::testing::{Compression, ImageBuilder, LayerBuilder};

use crate::mount::Mount;
use crate::workspace::{Workspace, noise, sample};

const NAMES: [&str; 5] = ["a", "b", "+", "a.long.name", "Z"];

#[derive(Clone, PartialEq)]
enum Node {
    Directory,
    /// The seed of the file's attributes, which a hard link to it must repeat.
    File(u64),
    /// The directory that a link has pointed to.
    Symlink(String),
    Other,
}

/// Tracks the tree just enough to write layers that are valid.
struct Generator {
    rng: Rng,
    tree: BTreeMap<String, Node>,
}

fn with_attributes(layer: LayerBuilder, seed: u64) -> LayerBuilder {
    let mut rng = Rng::with_seed(seed);
    let layer = layer.mode(rng.u32(..0o10000)).owner(rng.u32(..100_000), rng.u32(..100_000));
    let layer = layer.mtime(rng.u64(..1 << 31));
    if rng.bool() { layer } else { layer.xattr("trusted.a", noise(seed, rng.usize(1..300))) }
}

impl Generator {
    fn pick(&mut self, is_wanted: impl Fn(&Node) -> bool) -> Option<(String, Node)> {
        let nodes: Vec<_> = self.tree.iter().filter(|(_, node)| is_wanted(node)).collect();
        self.rng.choice(nodes).map(|(path, node)| (path.clone(), node.clone()))
    }

    fn directory(&mut self) -> String {
        self.pick(|node| *node == Node::Directory).unwrap().0
    }

    fn empty(&mut self, path: &str) {
        self.tree.retain(|other, _| !other.starts_with(&format!("{path}/")));
    }

    fn layer(&mut self) -> LayerBuilder {
        let mut layer = LayerBuilder::new();
        for _ in 0..self.rng.usize(..4) {
            let directory = self.directory();
            let name = self.rng.choice(NAMES).unwrap();
            if self.rng.u8(..4) == 0 && directory != "." {
                layer = layer.file(format!("{directory}/.wh..wh..opq"), "");
                self.empty(&directory);
            } else {
                layer = layer.file(format!("{directory}/.wh.{name}"), "");
                self.empty(&format!("{directory}/{name}"));
                self.tree.remove(&format!("{directory}/{name}"));
            }
        }
        for _ in 0..self.rng.usize(..60) {
            layer = self.add_entry(layer);
        }
        layer
    }

    fn add_entry(&mut self, layer: LayerBuilder) -> LayerBuilder {
        let name = self.rng.choice(NAMES).unwrap();
        let mut path = format!("{}/{name}", self.directory());
        let mut spelling = path.clone();
        if self.rng.u8(..4) == 0
            && let Some((link, Node::Symlink(target))) =
                self.pick(|node| matches!(node, Node::Symlink(_)))
            && self.tree.get(&target) == Some(&Node::Directory)
        {
            path = format!("{target}/{name}");
            spelling = format!("{link}/{name}");
        }
        let seed = self.rng.u64(..);
        let original = self.pick(|node| matches!(node, Node::File(_)));
        let (layer, node) = match (self.rng.u8(..10), original) {
            (0..4, _) => (with_attributes(layer.dir(spelling), seed), Node::Directory),
            (4, _) => {
                let target = self.directory();
                (layer.symlink(spelling, format!("/{target}")), Node::Symlink(target))
            }
            (5, Some((target, Node::File(seed)))) if !target.starts_with(&path) => {
                // So spelt, the link takes no attributes from an earlier entry of that name.
                let layer = layer.hard_link(spelling, format!("/{target}"));
                (with_attributes(layer, seed), Node::File(seed))
            }
            (6, _) => (with_attributes(layer.fifo(spelling), seed), Node::Other),
            _ => {
                let len = self.rng.choice([0, 1, 511, 4095, 4096, 4097, 70_000]).unwrap();
                (with_attributes(layer.file(spelling, noise(seed, len)), seed), Node::File(seed))
            }
        };
        if node != Node::Directory {
            self.empty(&path);
        }
        self.tree.insert(path, node);
        layer
    }
}

fn compare_with_umoci(seeds: std::ops::Range<u64>) {
    for seed in seeds {
        println!("seed {seed}");
        let tree = BTreeMap::from([(".".to_owned(), Node::Directory)]);
        let mut generator = Generator { rng: Rng::with_seed(seed), tree };
        let mut image = ImageBuilder::new();
        for _ in 0..8 {
            image = image.layer(generator.layer());
        }
        let workspace = Workspace::new();
        Mount::image(&workspace.import(&image).unwrap())
            .assert_same_as_umoci(&workspace, "layout:latest");
    }
}

#[test]
fn random_layers_add_up_as_with_umoci() {
    compare_with_umoci(0..8);
}

#[test]
#[ignore = "long: unpacks 200 images twice"]
fn many_random_layers_add_up_as_with_umoci() {
    compare_with_umoci(8..208);
}

#[test]
fn a_tar_stream_with_random_damage_is_read_or_refused() {
    let mut tar = Vec::new();
    let layer = LayerBuilder::new().dir("d").xattr("user.a", "b").file("d/f".repeat(40), "data");
    layer.symlink("s", "d").hard_link("s/h", "s").char_device("c", 1, 2).write_tar(&mut tar);
    let workspace = Workspace::new();
    let mut rng = Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..100 {
        let mut damaged = tar.clone();
        for block in damaged.chunks_mut(512) {
            let is_header = block[257..].starts_with(b"ustar");
            if rng.u8(..3) == 0 {
                block[rng.usize(..160)] = rng.choice(*b"\0\xff\x80/.0157SxL").unwrap();
            }
            if is_header {
                let mut header = tar::Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
        }
        let image = ImageBuilder::new().tar_layer(damaged).compression(Compression::None);
        match workspace.import(&image) {
            Ok(image) => drop(
                workspace.shell(&format!("fsck.erofs {}", image.root.display()), "erofs-utils"),
            ),
            Err(_) => refused += 1,
        }
    }
    assert!((10..90).contains(&refused), "{refused}");
    workspace.import(&sample(1)).unwrap();
}
