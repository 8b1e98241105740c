//! Cached reads through a copy-on-write overlay and from a qcow2 image, beside those of the raw one.

use std::fs::{self, File};
use std::io::{self, Write};

use anyhow::Result;
use turnstile_bare::Step;
use turnstile_bare::step::Load;
use turnstile_harness::program::{Program, output_of};
use turnstile_harness::vmm::DiskMode;

use super::load::{self, CPU, KICKS, MEDIAN, SPEED, TAIL};
use crate::bench::{Bench, IMAGE, OVERLAY, QCOW2_IMAGE};
use crate::contender::{Attachment, Group};
use crate::experiment::{Experiment, Label, Trial};
use crate::metric::Readings;
use crate::target::{Rival, Target};
use crate::vm::Setup;

pub fn suite() -> Vec<Experiment> {
    let overlay = DiskMode::Overlay(OVERLAY);
    vec![
        experiment(("overlay-1", "4 KiB read through an overlay, depth 1"), overlay, 1),
        experiment(("overlay-32", "4 KiB read through an overlay, depth 32"), overlay, 32),
        experiment(("qcow2-1", "4 KiB read of a qcow2 image, depth 1"), DiskMode::Qcow2, 1),
        experiment(("qcow2-32", "4 KiB read of a qcow2 image, depth 32"), DiskMode::Qcow2, 32),
    ]
}

fn experiment(label: Label, mode: DiskMode, depth: u16) -> Experiment {
    let metrics = &[SPEED, MEDIAN, TAIL, CPU, KICKS];
    Experiment {
        targets: vec![
            Target::relative(SPEED, 0.8, Rival::Named("turnstile-raw")),
            Target::relative(SPEED, 1.0, Rival::AnyPeer),
        ],
        uses_image: true,
        ..Experiment::new(label, Group::Format, metrics, move |trial| measure(trial, mode, depth))
    }
}

fn measure(trial: Trial<'_>, mode: DiskMode, depth: u16) -> Result<Readings> {
    let bench = trial.bench;
    let disk = if trial.contender.attachment == Attachment::Raw { DiskMode::Cached } else { mode };
    let load = Load { depth, ..load::cached_reads(trial) };
    let run = bench.image.while_cached(|| {
        match disk {
            DiskMode::Qcow2 => cache_qcow2_image(bench)?,
            DiskMode::Overlay(_) => make_overlay(bench)?,
            _ => {}
        }
        load::in_guest(trial, Step::Load, load, Setup { disk, ..Setup::default() })
    })?;
    Ok(run.readings(bench, CPU, 1))
}

/// Makes a new and empty overlay, so that every read is looked up there and served from the image.
fn make_overlay(bench: &Bench) -> Result<()> {
    let path = bench.directory().join(OVERLAY);
    if path.exists() {
        fs::remove_file(path)?;
    }
    qemu_img(bench, &["create", "-f", "qcow2", "-F", "raw", "-b", IMAGE, OVERLAY])
}

/// Leaves the whole of a qcow2 copy of the image in the host's cache, with folios of the same size.
fn cache_qcow2_image(bench: &Bench) -> Result<()> {
    let path = bench.directory().join(QCOW2_IMAGE);
    if !path.exists() {
        qemu_img(bench, &["convert", "-f", "raw", "-O", "qcow2", IMAGE, QCOW2_IMAGE])?;
        let contents = fs::read(&path)?;
        let mut file = File::create(&path)?;
        for folio in contents.chunks(bench.image.folio_bytes as usize) {
            file.write_all(folio)?;
        }
        file.sync_data()?;
    }
    io::copy(&mut File::open(path)?, &mut io::sink())?;
    Ok(())
}

fn qemu_img(bench: &Bench, arguments: &[&str]) -> Result<()> {
    output_of(Program::QEMU_IMG.command()?.args(arguments).current_dir(bench.directory()))?;
    Ok(())
}
