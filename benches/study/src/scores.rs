//! The user's file of scores for the kernel's functions.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub struct Scores(BTreeMap<String, f64>);

impl Scores {
    pub fn load(path: &Path) -> Result<Self> {
        let read = || Self::parse(&fs::read_to_string(path)?);
        read().with_context(|| format!("--scores {}", path.display()))
    }

    pub fn of(&self, function: &str) -> Option<f64> {
        // The compiler's suffixes, as in `.isra.0`, are no part of the name.
        self.0.get(function).or_else(|| self.0.get(function.split('.').next()?)).copied()
    }

    fn parse(text: &str) -> Result<Self> {
        let mut reader = csv::ReaderBuilder::new();
        reader.has_headers(false).flexible(true).comment(Some(b'#')).trim(csv::Trim::All);
        let text = text.trim_start_matches('\u{feff}');
        let mut scores = BTreeMap::new();
        for (index, row) in reader.from_reader(text.as_bytes()).records().enumerate() {
            let row = row?;
            let function = row.get(0).unwrap_or_default();
            let is_heading = index == 0 && function.eq_ignore_ascii_case("function");
            if is_heading || row.iter().all(str::is_empty) {
                continue;
            }
            let line = row.position().map_or(0, csv::Position::line);
            let score = row.get(1).and_then(|text| text.parse().ok()).unwrap_or(f64::NAN);
            ensure!(
                (0.0..f64::INFINITY).contains(&score) && row.iter().skip(2).all(str::is_empty),
                "line {line} is not FUNCTION,SCORE with a score from 0"
            );
            ensure!(
                scores.insert(function.into(), score).is_none(),
                "line {line}: {function} has a score already"
            );
        }
        ensure!(!scores.is_empty(), "it has no scores");
        Ok(Self(scores))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spreadsheets_file_is_read_and_a_wrong_line_is_named() {
        let scores =
            Scores::parse("\u{feff}Function,EPSS\r\n# a note\r\n\"vfs_read\", 0.5\r\n,\r\n")
                .unwrap();
        assert_eq!(["vfs_read.isra.0", "vfs_write"].map(|it| scores.of(it)), [Some(0.5), None]);
        for text in ["a,1\nb,-1", "a,1\nb;1", "a,1\na,2", "a,1\nb,NaN", "a,1\nb,0,5"] {
            assert!(Scores::parse(text).err().unwrap().to_string().starts_with("line 2"), "{text}");
        }
        assert!(Scores::parse("").is_err());
    }
}
