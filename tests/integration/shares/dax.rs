//! The DAX window when it is too small, when a disk reads and writes it, and when its file shrinks.

use turnstile_lab::eventually;

use crate::bare::Socket;
use crate::guests::Image;
use crate::support::{Cost, Dir, MIB, mount, pattern, power_off, vm};

#[test]
fn files_of_four_times_the_window_are_read_and_written() {
    const WINDOW_MIB: usize = 8;
    const LEN: usize = 4 * WINDOW_MIB * MIB;
    let dir = Dir::new();
    let source = pattern(1, LEN);
    dir.write("source", &source);
    let share = |tag| dir.share(tag, &format!(",dax={tag},window={WINDOW_MIB}M"));
    let mut guest = vm().flag("--share", share("eager")).flag("--share", share("lazy")).boot();
    for tag in ["eager", "lazy"] {
        // Linux sends a write that grows a file as a request, so this one has its size already.
        dir.write(tag, pattern(2, LEN));
        mount(&mut guest, tag, "dax");
        let copy = format!("dd if=/tmp/{tag}/source of=/tmp/{tag}/{tag} bs=1M conv=notrunc,fsync");
        let copy = Cost::of(&mut guest, &copy).print(tag);
        assert!(dir.read(tag) == source, "{tag}");
        assert_eq!([copy.requests(tag, "read"), copy.requests(tag, "write")], [0, 0]);
        assert!(copy.requests(tag, "setupmapping") >= 2 * (LEN / (2 * MIB)) as u64);
    }
    power_off(guest);
}

#[test]
fn direct_disk_io_has_its_buffers_in_the_window() {
    let dir = Dir::new();
    let contents = pattern(1, MIB);
    let disks = [(); 2].map(|()| Image::with_contents(&contents));
    let mut guest = vm()
        .flag("--share", dir.share("dax", ",dax,window=64M"))
        .flag("--disk", &disks[0])
        .flag("--disk", disks[1].with_options("direct"))
        .boot();
    mount(&mut guest, "dax", "dax");
    for (name, disk) in ["vdb", "vdc"].into_iter().zip(&disks) {
        // fio deletes the file of its buffers, unless it was there before.
        dir.write(name, vec![0; 2 * MIB]);
        let fio = format!(
            "fio --name=window --filename=/dev/{name} --direct=1 --mem=mmapshared:/tmp/dax/{name}"
        );
        let read = Cost::of(&mut guest, &format!("{fio} --rw=read --bs=1M"));
        assert!(dir.read(name)[..MIB] == contents, "{name}");
        assert_eq!(read.requests("dax", "write"), 0);

        guest.run(&format!(
            "{fio} --rw=randwrite --bs=16k --ioengine=libaio --iodepth=8 --verify_state_save=0 \
             --verify=pattern --verify_pattern='\"from-dax\"'"
        ));
        assert!(std::fs::read(disk.path()).unwrap() == b"from-dax".repeat(MIB / 8), "{name}");
    }
    power_off(guest);
}

#[test]
fn a_program_that_touches_what_the_host_has_truncated_ends_the_run() {
    let dir = Dir::new();
    dir.write("file", pattern(1, MIB));
    let mut guest =
        vm().flag("--share", dir.share("dax", ",dax=lazy,cache=always,window=8M")).boot();
    mount(&mut guest, "dax", "dax");
    let socket = Socket::of(&guest.process);
    guest.process.send(
        "fio --name=loop --filename=/tmp/dax/file --ioengine=mmap --rw=read --invalidate=0 \
         --thread --time_based --runtime=1h\n",
    );
    eventually("the program has read all of its mapping", || {
        let violations = socket.stats().ept_violations.unwrap().by_region["dax"];
        (violations >= (MIB / 4096) as u64).then_some(())
    });
    dir.write("file", "");
    let stderr = guest.finish().assert("error", 125).output.stderr;
    assert!(stderr.contains("truncated"), "{stderr}");
}
