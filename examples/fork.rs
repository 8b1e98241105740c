//! Warms a guest once, saves it, and runs a command in each of several clones.

use std::env;
use std::error::Error;
use std::time::Instant;

use turnstile::{Command, Disk, Vm};

const CLONES: usize = 4;

fn main() -> Result<(), Box<dyn Error>> {
    let args: Vec<_> = env::args_os().skip(1).collect();
    let [image, snapshot] = &args[..] else {
        return Err("usage: fork ROOT_IMAGE SNAPSHOT_DIR".into());
    };

    let vm = Vm::builder().rootfs(Disk::new(image)).ephemeral(true).agent(true).start()?;
    vm.run(&Command::new("sh").args(["-c", "echo warm >/tmp/state"]))?;
    vm.snapshot(snapshot)?;

    // A fork needs no folder. A restore works in any process, and at any later time.
    let mut clones = vm.fork(CLONES)?;
    clones.push(Vm::restore(snapshot)?);
    let command = Command::new("cat").args(["/tmp/state", "/proc/sys/kernel/random/uuid"]);
    for clone in clones {
        let start = Instant::now();
        let output = clone.start()?.run(&command)?;
        let text = String::from_utf8_lossy(&output.stdout).replace('\n', " ");
        println!("{text}after {:?}", start.elapsed());
    }
    Ok(())
}
