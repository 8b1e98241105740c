//! Container images: `turnstile image`, and what a run with `--image` does before its VM starts.

pub mod boot_cache;
mod progress;

use std::ffi::{OsStr, OsString};

use progress::Stderr;
use turnstile_image::{Listing, Source, Store};
use turnstile_sys::Context;

use crate::args::VmArgs;
use crate::failure::{self, Failure};
use crate::output::{self, say};
use crate::{kernel, units};

#[derive(Clone, Debug, clap::Subcommand)]
pub enum Subcommand {
    /// Fetch the newest version of an image, or import an archive or OCI layout, and print its ID
    Pull {
        #[arg(value_name = "NAME|PATH")]
        source: OsString,
    },
    /// List the images that you have
    #[command(alias = "ls")]
    List {
        /// Print only the IDs
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,

        /// Print an array with an object for each name
        #[arg(long)]
        json: bool,
    },
    /// Remove images by name or ID. VMs that run them go on, but snapshots of those need them again
    #[command(alias = "rm")]
    Remove {
        #[arg(value_name = "NAME|ID", required = true)]
        names: Vec<String>,
    },
}

pub fn run(subcommand: Subcommand) -> Result<u8, Failure> {
    let store = open_store()?;
    match subcommand {
        Subcommand::Pull { source } => {
            let image = store.pull(&Source::parse(&source)?, &Stderr::default())?;
            output::print(image.id + "\n")
        }
        Subcommand::List { quiet, json } => list(&store.list()?, quiet, json),
        Subcommand::Remove { names } => remove(&store, &names),
    }
}

/// Gives a run with `--image` that image and a kernel, fetching them if need be. No thread is left.
pub fn provide(args: &mut VmArgs) -> Result<(), Failure> {
    let Some(name) = &args.image.image else { return Ok(()) };
    let image = get(name)?;
    args.image.take(image, &mut args.run.command)?;
    if args.kernel.is_none() {
        kernel::ensure_cached()?;
    }
    Ok(())
}

fn get(name: &OsStr) -> Result<turnstile_image::Image, Failure> {
    let source = Source::parse(name)?;
    Ok(open_store()?.get(&source, &Stderr::default())?)
}

fn open_store() -> Result<Store, Failure> {
    let no_cache =
        || Failure::configuration("there is no place for images; set TURNSTILE_CACHE or HOME");
    Ok(Store::open(turnstile_initramfs::cache_dir().ok_or_else(no_cache)?.join("images"))?)
}

fn list(images: &[Listing], quiet: bool, json: bool) -> Result<u8, Failure> {
    if json {
        return output::print(
            serde_json::to_string_pretty(images).context("list the images")? + "\n",
        );
    }
    let short_id = |image: &Listing| {
        image.id.trim_start_matches("sha256:").chars().take(12).collect::<String>()
    };
    if quiet {
        let ids: std::collections::BTreeSet<_> = images.iter().map(short_id).collect();
        return output::print(ids.into_iter().map(|id| id + "\n").collect::<String>());
    }
    let cells = |image: &Listing| {
        let name = image.name.clone().unwrap_or_else(|| "<none>".into());
        let day = image.created.as_deref().unwrap_or("-").chars().take(10).collect();
        [name, short_id(image), day, units::bytes(image.size_bytes)]
    };
    output::print(output::table(["NAME", "ID", "CREATED", "SIZE"], images.iter().map(cells)))
}

/// One name that fails does not keep the others.
fn remove(store: &Store, names: &[String]) -> Result<u8, Failure> {
    let mut status = 0;
    for name in names {
        match store.remove(name) {
            Ok(removed) => {
                let untagged = removed.untagged.iter().map(|name| format!("Untagged: {name}\n"));
                let deleted = removed.deleted.iter().map(|id| format!("Deleted: {id}\n"));
                output::print(untagged.chain(deleted).collect::<String>())?;
            }
            Err(error) => {
                say!("{}", output::printable(&error.to_string()));
                status = failure::FAILED;
            }
        }
    }
    Ok(status)
}

impl From<turnstile_image::Error> for Failure {
    fn from(error: turnstile_image::Error) -> Self {
        // A registry or an archive has chosen a part of the text.
        Self { status: failure::FAILED, message: output::printable(&error.to_string()) }
    }
}
