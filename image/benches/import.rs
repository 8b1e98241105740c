//! Imports an OCI layout, beside `umoci unpack` of the same: wall time and peak resident memory.
//!
//! `cargo bench -p turnstile-image --bench import -- --size 100:10000 --size 1024:100000`
//!
//! Each run is a process of its own, and starts with the layout in the page cache and nothing
//! left to write. Turnstile's time includes syncing its result, and umoci's does not.

use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;
use std::{env, fs, io, mem};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use turnstile_image::testing::{ImageBuilder, LayerBuilder};

const FILES_PER_DIRECTORY: usize = 50;

#[derive(Parser)]
struct Args {
    /// An image to import: the size of its files, and their number.
    #[arg(long, value_name = "MIB:FILES", value_parser = parse_size)]
    #[arg(default_values = ["100:10000", "1024:100000"])]
    size: Vec<Size>,
    /// The number of layers over which the files are spread.
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..))]
    layers: u16,
    /// How often each program imports each image.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Where to work. It should be on a disk.
    #[arg(long, default_value = env!("CARGO_TARGET_TMPDIR"))]
    dir: PathBuf,
    /// Only writes the layout of the first size there.
    #[arg(long, hide = true)]
    write_layout: Option<PathBuf>,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy)]
struct Size {
    mib: usize,
    files: usize,
}

fn parse_size(text: &str) -> Result<Size> {
    let (mib, files) = text.split_once(':').context("it is not MIB:FILES")?;
    Ok(Size { mib: mib.parse()?, files: files.parse()? })
}

struct Sample {
    seconds: f64,
    peak_kib: i64,
}

fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(layout) = &args.write_layout {
        return write_layout(args.size[0], args.layers.into(), layout);
    }
    println!("| Image | Program | Median time | Range | Peak RSS |");
    println!("| --- | --- | ---: | ---: | ---: |");
    for &size in &args.size {
        compare(size, &args)?;
    }
    Ok(())
}

fn compare(size: Size, args: &Args) -> Result<()> {
    let directory = tempfile::tempdir_in(&args.dir)?;
    let layout = directory.path().join("layout");
    let output = directory.path().join("output");
    // A child's peak counts what its parent had, so another process builds the image.
    let mut builder = Command::new(env::current_exe()?);
    builder
        .arg(format!("--size={}:{}", size.mib, size.files))
        .arg(format!("--layers={}", args.layers));
    measure(builder.arg("--write-layout").arg(&layout))?;

    let mut turnstile = Command::new(env!("CARGO_BIN_EXE_turnstile-image-driver"));
    turnstile.arg(&output).arg("pull").arg(&layout).stderr(Stdio::null());
    let mut umoci = Command::new("umoci");
    umoci.arg("unpack").arg(format!("--image={}:latest", layout.display()));
    if !rustix::process::geteuid().is_root() {
        umoci.arg("--rootless");
    }
    umoci.arg(&output);

    let mut programs =
        [("Turnstile", turnstile, Vec::new()), ("`umoci unpack`", umoci, Vec::new())];
    for round in 0..usize::from(args.rounds) {
        for turn in 0..programs.len() {
            let (_, command, samples) = &mut programs[(round + turn) % 2];
            rustix::fs::syncfs(fs::File::open(&directory)?)?;
            samples.push(measure(command)?);
            fs::remove_dir_all(&output)?;
        }
    }
    for (name, _, mut samples) in programs {
        samples.sort_by(|first, second| first.seconds.total_cmp(&second.seconds));
        let last = samples.len() - 1;
        let median = samples[last / 2].seconds.midpoint(samples[samples.len() / 2].seconds);
        let peak_kib = samples.iter().map(|sample| sample.peak_kib).max().unwrap_or_default();
        println!(
            "| {} MiB, {} files | {name} | {median:.2} s | {:.2} to {:.2} s | {} MiB |",
            size.mib,
            size.files,
            samples[0].seconds,
            samples[last].seconds,
            peak_kib / 1024
        );
    }
    Ok(())
}

fn measure(command: &mut Command) -> Result<Sample> {
    let start = Instant::now();
    let child = command.stdout(Stdio::null()).spawn();
    let pid = child.with_context(|| format!("cannot run {command:?}"))?.id().cast_signed();
    let mut status = 0;
    // SAFETY: `rusage` is all integers.
    let mut usage: libc::rusage = unsafe { mem::zeroed() };
    // SAFETY: Both pointers are to locals of the right types.
    let waited = unsafe { libc::wait4(pid, &raw mut status, 0, &raw mut usage) };
    ensure!(waited == pid, io::Error::last_os_error());
    ensure!(status == 0, "{command:?}: {}", ExitStatus::from_raw(status));
    Ok(Sample { seconds: start.elapsed().as_secs_f64(), peak_kib: usage.ru_maxrss })
}

/// As in real images, most files are small, a few hold most of the bytes, and gzip takes the
/// whole to less than half.
fn write_layout(size: Size, layers: usize, layout: &Path) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut words = [[0; 8]; 256];
    rng.fill(words.as_flattened_mut());
    let weights: Vec<usize> = (0..size.files).map(|_| 1_000_000 / rng.usize(1..=10_000)).collect();
    let total_weight: usize = weights.iter().sum();

    let tree = layout.with_file_name("tree");
    for (number, weight) in weights.iter().enumerate() {
        let len = (size.mib << 20) * weight / total_weight;
        let mut content = Vec::with_capacity(len + 8);
        while content.len() < len {
            content.extend(words[rng.usize(..words.len())]);
        }
        let layer = number * layers / size.files;
        let directory = tree.join(format!("{layer}/package-{}", number / FILES_PER_DIRECTORY));
        fs::create_dir_all(&directory)?;
        fs::write(directory.join(format!("module-{number}.py")), &content[..len])?;
    }
    let mut image = ImageBuilder::new();
    for layer in 0..layers {
        let directory = tree.join(layer.to_string());
        fs::create_dir_all(&directory)?;
        image = image.layer(LayerBuilder::new().dir("usr").host_path("usr/lib", directory));
    }
    image.write_layout(layout);
    Ok(fs::remove_dir_all(tree)?)
}
