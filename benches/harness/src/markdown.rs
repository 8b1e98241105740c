//! Tables in Markdown, padded so that they read well in a terminal too.

/// The cell of a figure that was not measured.
pub const NOTHING: &str = "–";

pub fn cell(value: Option<impl ToString>) -> String {
    value.map_or(NOTHING.into(), |value| value.to_string())
}

/// The first `text_columns` are aligned to the left, and the numbers after them to the right.
pub fn table(headings: &[&str], text_columns: usize, mut rows: Vec<Vec<String>>) -> String {
    rows.insert(0, headings.iter().map(ToString::to_string).collect());
    let mut lines = vec![String::from("|"); rows.len()];
    let mut rule = String::from("|");
    for column in 0..headings.len() {
        let width = rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).max(3);
        let is_text = column < text_columns;
        rule += &format!(" {:->width$} |", if is_text { '-' } else { ':' });
        for (line, row) in lines.iter_mut().zip(&rows) {
            let text = &row[column];
            *line +=
                &if is_text { format!(" {text:<width$} |") } else { format!(" {text:>width$} |") };
        }
    }
    lines.insert(1, rule);
    lines.join("\n") + "\n"
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_table_is_aligned() {
        let rows = vec![vec!["host".into(), "20.0 ±5%".into()]];
        let expected = "| Who  |       µs |\n| ---- | -------: |\n| host | 20.0 ±5% |\n";
        assert_eq!(super::table(&["Who", "µs"], 1, rows), expected);
    }
}
