//! What all panels share.

use plotters::style::RGBColor;

pub const WIDTH: u32 = 380;

/// Okabe and Ito's, which the colour-blind can tell apart, a grey and black.
pub const COLOURS: [RGBColor; 8] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
    RGBColor(170, 170, 170),
    RGBColor(0, 0, 0),
];
