//! A guest's network without root: Ethernet frames in, the host's sockets out.
