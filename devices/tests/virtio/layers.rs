//! Copy-on-write layers and qcow2, compared with a disk in memory and judged by `qemu-img`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use tempfile::TempDir;
use turnstile_devices::virtio::block::{
    BlockOptions, Cache, Engine, Image, Layer, OpenOptions, Stack, create_overlay,
};
use turnstile_lab::QemuImg;

use crate::rig::*;
use crate::support::seeded;

/// The disk ends within a block of an ephemeral layer, and within a cluster.
const LEN: usize = (1 << 20) - 3 * 512;

/// A directory with the raw image `base`, and what the disk must hold.
struct Site {
    dir: TempDir,
    direct: bool,
    expected: Vec<u8>,
    runner: TestRunner,
}

impl Site {
    fn new() -> Self {
        let dir = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut expected = original()[..LEN].to_vec();
        expected[128 << 10..384 << 10].fill(0);
        fs::write(dir.path().join("base"), &expected).unwrap();
        Self { dir, direct: false, expected, runner: TestRunner::new(seeded(1)) }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    fn qemu_img(&self) -> QemuImg<'_> {
        QemuImg(self.dir.path())
    }

    fn image(&self, name: &str, read_only: bool) -> Image {
        let options =
            OpenOptions { read_only, direct: self.direct, known_raw: true, may_be_empty: false };
        Image::open(&self.path(name), options).unwrap()
    }

    fn base(&self) -> Stack {
        self.image("base", true).into()
    }

    fn qcow2(&self, name: &str, read_only: bool) -> Layer {
        Layer::qcow2(self.image(name, read_only), Cache::Writeback).unwrap()
    }

    fn with_overlay(&self) -> Stack {
        let mut stack = self.base();
        create_overlay(&self.path("overlay"), stack.top(), &self.path("base")).unwrap();
        stack.push(self.qcow2("overlay", false));
        stack
    }

    fn with_ephemeral_layer(&self, mut stack: Stack) -> Stack {
        File::create(self.path("scratch")).unwrap().set_len(LEN as u64).unwrap();
        stack.push(Layer::ephemeral(self.image("scratch", false), LEN as u64));
        stack
    }

    /// Sends random requests of every kind, and checks each read.
    fn exercise(&mut self, rig: &mut Rig, requests: usize) {
        let sectors = LEN / 512;
        let start = prop_oneof![0..sectors, (0..sectors / 128).prop_map(|it| it * 128)];
        let count =
            prop_oneof![4 => 0..20_usize, 2 => Just(8), 1 => Just(128), 1 => 100..400_usize];
        let request = (0..10_u8, start, count, 1..=u8::MAX);
        for _ in 0..requests {
            let (kind, start, count, fill) = request.new_tree(&mut self.runner).unwrap().current();
            let range = start * 512..sectors.min(start + count) * 512;
            let sector = start as u64;
            let len = u32::try_from(range.len()).unwrap();
            let expected = &mut self.expected[range.clone()];
            match kind {
                _ if len == 0 => assert_eq!(rig.request(WRITE, sectors as u64, &[]), OK),
                0..=2 => {
                    expected.fill(fill);
                    assert_eq!(rig.send(WRITE, sector, expected), OK);
                }
                3 => {
                    expected.fill(0);
                    assert_eq!(rig.clear(WRITE_ZEROES, sector, len / 512, (fill % 2).into()), OK);
                }
                4 => {
                    assert_eq!(rig.clear(DISCARD, sector, len / 512, 0), OK);
                    let left = rig.read(sector, len).unwrap();
                    assert!(left.iter().zip(&*expected).all(|(new, old)| new == old || *new == 0));
                    expected.copy_from_slice(&left);
                }
                5 if fill < 32 => assert_eq!(rig.request(FLUSH, 0, &[]), OK),
                _ => assert!(rig.read(sector, len).unwrap() == expected, "{range:?}"),
            }
        }
        assert!(read_all(rig) == self.expected);
    }

    #[track_caller]
    fn assert_qemu_agrees(&self, image: &str) {
        fs::write(self.path("expected"), &self.expected).unwrap();
        self.qemu_img().run(&format!("check -f qcow2 {image}"));
        self.qemu_img().run(&format!("compare -f qcow2 -F raw {image} expected"));
    }
}

fn start(stack: Stack) -> Rig {
    Rig::of(stack, BlockOptions::new("disk"))
}

fn read_all(rig: &mut Rig) -> Vec<u8> {
    rig.read(0, LEN.try_into().unwrap()).unwrap()
}

#[test]
fn every_kind_of_qcow2_image_takes_random_requests_and_stays_what_qemu_reads() {
    let kinds = [
        ("", false),
        ("", true),
        ("-c", false),
        ("-c -o cluster_size=4096", true),
        ("-o compat=0.10", false),
        ("-o cluster_size=512,refcount_bits=64", false),
        ("-o cluster_size=512,refcount_bits=1", true),
        ("-o cluster_size=2M,preallocation=metadata", false),
    ];
    for (options, direct) in kinds {
        println!("{options}, direct: {direct}");
        let mut site = Site { direct, ..Site::new() };
        site.qemu_img().run(&format!("convert -f raw -O qcow2 {options} base image"));
        for _ in 0..2 {
            let mut rig = start(Stack::new(site.qcow2("image", false)));
            site.exercise(&mut rig, 100);
            drop(rig);
            site.assert_qemu_agrees("image");
        }
    }
}

#[test]
fn an_overlay_takes_every_change_and_leaves_its_base_alone() {
    for direct in [false, true] {
        let mut site = Site { direct, ..Site::new() };
        let base = site.expected.clone();
        for _ in 0..2 {
            let mut rig = start(site.with_overlay());
            site.exercise(&mut rig, 100);
            drop(rig);
            site.assert_qemu_agrees("overlay");
        }
        assert!(fs::read(site.path("base")).unwrap() == base);
    }
}

#[test]
fn an_ephemeral_layer_takes_every_change_with_every_engine() {
    let modes = [(Engine::Auto, true), (Engine::Threads, false), (Engine::Mmap, false)];
    for (engine, direct) in modes {
        let mut site = Site { direct, ..Site::new() };
        site.qemu_img().run("convert -f raw -O qcow2 base image");
        let stack = site.with_ephemeral_layer(Stack::new(site.qcow2("image", true)));
        let mut rig = Rig::of(stack, BlockOptions { engine, ..BlockOptions::new("disk") });
        site.exercise(&mut rig, 1500);
    }
}

#[test]
fn cached_reads_stay_on_the_queue_and_each_layer_is_mapped() {
    let site = Site::new();
    let options = BlockOptions { engine: Engine::Mmap, ..BlockOptions::new("disk") };
    let mut rig = Rig::of(site.with_overlay(), options);
    assert_eq!(rig.send(WRITE, 1024, &[9; 4096]), OK);
    let deferred = rig.counters[0].deferred.get();
    for _ in 0..200 {
        assert_eq!(rig.read(1024, 4096).unwrap(), [9; 4096]);
        assert_eq!(rig.read(8, 4096).unwrap(), site.expected[4096..8192]);
    }
    assert_eq!(rig.read(1023, 1024).unwrap()[512..], [9; 512]);
    assert_eq!(rig.counters[0].deferred.get(), deferred);
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    for name in ["base", "overlay"] {
        assert!(maps.contains(site.path(name).to_str().unwrap()), "{name} is not mapped");
    }
}

#[test]
fn a_discard_gives_the_top_layers_space_back() {
    let site = Site::new();
    let stacks =
        [("overlay", site.with_overlay()), ("scratch", site.with_ephemeral_layer(site.base()))];
    for (name, stack) in stacks {
        let mut rig = start(stack);
        let bytes = || site.path(name).metadata().unwrap().blocks() * 512;
        assert_eq!(rig.send(WRITE, 0, &vec![9; 512 << 10]), OK);
        let before = bytes();
        assert_eq!(rig.clear(DISCARD, 0, 1024, 0), OK);
        assert!(bytes() < before - (500 << 10), "{name}");
    }
}

#[test]
fn an_overlay_that_is_cut_short_fails_and_does_not_grow_back() {
    let site = Site::new();
    let mut rig = start(site.with_overlay());
    assert_eq!(rig.send(WRITE, 0, &[9; 512]), OK);
    let overlay = File::options().write(true).open(site.path("overlay")).unwrap();
    overlay.set_len(overlay.metadata().unwrap().len() - (64 << 10)).unwrap();
    assert_eq!(rig.read(0, 512), Err(IOERR));
    assert_eq!([0, 1024].map(|sector| rig.send(WRITE, sector, &[9; 512])), [IOERR; 2]);
}

#[test]
fn a_saved_layer_stands_for_those_that_it_was_made_of() {
    let mut site = Site::new();
    site.qemu_img().run("create -f qcow2 -o cluster_size=512 -F raw -b base overlay");
    let mut rig = start(site.with_overlay());
    site.exercise(&mut rig, 40);
    drop(rig);

    let mut stack = site.base();
    stack.push(site.qcow2("overlay", true));
    let mut rig = start(site.with_ephemeral_layer(stack));
    site.exercise(&mut rig, 40);
    rig.with_stack(|stack| {
        stack.save_layers(1, &File::create(site.path("layer")).unwrap()).unwrap();
        stack.save_whole(&File::create(site.path("whole")).unwrap()).unwrap();
    });
    assert!(fs::read(site.path("whole")).unwrap() == site.expected);
    let mut stack = site.base();
    stack.push(Layer::saved(site.image("layer", true), LEN as u64).unwrap());
    assert!(read_all(&mut start(stack)) == site.expected);

    let layer = File::options().write(true).open(site.path("layer")).unwrap();
    layer.write_all_at(&[0xff], layer.metadata().unwrap().len() - 1).unwrap();
    let error = Layer::saved(site.image("layer", true), LEN as u64).err().unwrap();
    assert_eq!(error.to_string(), "its list of extents is damaged");
}

#[test]
fn a_damaged_qcow2_image_gives_errors_and_no_panic() {
    let mut site = Site::new();
    site.qemu_img().run("convert -f raw -O qcow2 -c -o cluster_size=4096 base image");
    let whole = fs::read(site.path("image")).unwrap();
    // The header and the first entries of each table.
    let damage =
        (prop_oneof![0..112_usize, (4096..5 * 4096_usize).prop_map(|it| it & !0xfe0)], 1..=u8::MAX);
    let mut refusals = 0;
    for _ in 0..300 {
        let (offset, bits) = damage.new_tree(&mut site.runner).unwrap().current();
        let mut damaged = whole.clone();
        damaged[offset] ^= bits;
        fs::write(site.path("image"), damaged).unwrap();
        let layer = Layer::qcow2(site.image("image", true), Cache::Writeback);
        refusals += usize::from(layer.and_then(|layer| Stack::new(layer).head(32 << 10)).is_err());
    }
    assert!((30..300).contains(&refusals), "{refusals}");
}
