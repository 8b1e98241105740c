//! Who a process runs as, by the root's own `/etc/passwd` and `/etc/group`.

use std::fs;

use anyhow::{Context, Result};

/// A user of the guest's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Account {
    /// The user's number.
    pub uid: u32,
    /// The number of the user's main group.
    pub gid: u32,
    /// The numbers of all the user's groups, the main one first.
    pub groups: Vec<u32>,
    /// The home directory.
    pub home: String,
}

/// The group of a user whom `/etc/passwd` does not list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefaultGroup {
    /// The group with the user's own number.
    Own,
    /// Root's group, as in Docker. Images give it their files for that reason.
    Root,
}

impl Account {
    /// Looks up `USER[:GROUP]`, each a name or a number.
    pub fn find(wanted: &str, default_group: DefaultGroup) -> Result<Self> {
        let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        Self::find_in(wanted, default_group, &read("/etc/passwd"), &read("/etc/group"))
    }

    /// Does what [`find`](Self::find) does, given the text of both files.
    pub fn find_in(
        wanted: &str,
        default_group: DefaultGroup,
        passwd: &str,
        group: &str,
    ) -> Result<Self> {
        let (user, only_group) = match wanted.split_once(':') {
            Some((user, group)) => (user, Some(group)),
            None => (wanted, None),
        };
        let entry = look_up(passwd, user);
        let field = |index| entry.as_ref().and_then(|entry| entry.get(index).copied());
        let uid = id(field(2).unwrap_or(user))
            .with_context(|| format!("--user: the guest's /etc/passwd has no user `{user}`"))?;
        let gid = match only_group {
            Some(name) => id(look_up(group, name).map_or(name, |entry| entry[2]))
                .with_context(|| format!("--user: the guest's /etc/group has no group `{name}`"))?,
            None => field(3).and_then(id).unwrap_or(match default_group {
                DefaultGroup::Own => uid,
                DefaultGroup::Root => 0,
            }),
        };
        let is_member = |entry: &Vec<&str>| {
            only_group.is_none() && entry[3].split(',').any(|member| Some(member) == field(0))
        };
        let others = entries(group).filter(is_member).filter_map(|entry| id(entry[2]));
        let groups = [gid].into_iter().chain(others.filter(|other| *other != gid)).collect();
        let home = field(5).filter(|home| !home.is_empty()).unwrap_or("/").into();
        Ok(Self { uid, gid, groups, home })
    }
}

/// To the kernel the last number means "leave it as it is", which is root.
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

/// A line of either file starts with a name, a password and a number, and has at least one more
/// field.
fn entries(file: &str) -> impl Iterator<Item = Vec<&str>> {
    file.lines().map(|line| line.split(':').collect::<Vec<_>>()).filter(|fields| fields.len() >= 4)
}

fn look_up<'a>(file: &'a str, name_or_number: &str) -> Option<Vec<&'a str>> {
    let key = if id(name_or_number).is_some() { 2 } else { 0 };
    entries(file).find(|entry| entry[key] == name_or_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find(wanted: &str) -> Result<(u32, u32, Vec<u32>, String)> {
        let passwd = "broken\nroot:x:0:0::/root:/bin/sh\nweb:x:33:34::/srv:/bin/false\n";
        let group = "web:x:34:web\nlog:x:4:backup,web\nother:x:5:webmaster\n";
        let Account { uid, gid, groups, home } =
            Account::find_in(wanted, DefaultGroup::Own, passwd, group)?;
        Ok((uid, gid, groups, home))
    }

    #[test]
    fn a_known_user_brings_groups_and_a_home_unless_a_group_is_named() {
        for user in ["web", "33"] {
            assert_eq!(find(user).unwrap(), (33, 34, vec![34, 4], "/srv".into()));
        }
        assert_eq!(find("web:other").unwrap(), (33, 5, vec![5], "/srv".into()));
    }

    #[test]
    fn numbers_need_no_entry_and_names_do() {
        assert_eq!(find("1000").unwrap(), (1000, 1000, vec![1000], "/".into()));
        assert_eq!(find("1000:7").unwrap(), (1000, 7, vec![7], "/".into()));
        for wrong in ["", "broken", "web:", "web:staff", "-1", "4294967295", "0:4294967295"] {
            assert!(find(wrong).is_err(), "{wrong}");
        }
    }
}
