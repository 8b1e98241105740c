//! Boots a VM on a directory, runs a command in it, and prints the EPT violations that it caused.

use std::env;
use std::error::Error;

use turnstile::{Command, Counting, Share, Vm};

fn main() -> Result<(), Box<dyn Error>> {
    // The server of the shared root is this same program.
    turnstile::serve_if_child();
    let args: Vec<_> = env::args_os().skip(1).collect();
    let [root, program, args @ ..] = &args[..] else {
        return Err("usage: run DIR COMMAND [ARG...]".into());
    };

    let root = Share::directory("root", root);
    let builder = Vm::builder().root_share(root).ephemeral(true).agent(true);
    let vm = builder.counting(Counting::Reasons).start()?;
    let output = vm.run(&Command::new(program).args(args))?;
    print!("{}", String::from_utf8_lossy(&output.stdout));

    let stats = vm.stats();
    match stats.ept_violations {
        Some(violations) => println!("EPT violations: {:?}", violations.by_region),
        None => println!("EPT violations are not counted: {}", stats.unavailable["ept_violations"]),
    }
    Ok(())
}
