//! Short tasks like two of FastIOV's. Any bytes will do as their input.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::mem;

use crate::Result;

/// The number of a layer's inputs and outputs.
const WIDTH: usize = 512;

/// Searches breadth first, over edges of two words each.
pub fn search_graph(nodes: usize) -> Result {
    let mut neighbours = vec![Vec::new(); nodes];
    for edge in read_words()?.as_chunks().0 {
        let [from, to] = edge.map(|end| end as usize % nodes);
        neighbours[from].push(to);
        neighbours[to].push(from);
    }
    let mut is_seen = vec![false; nodes];
    let mut queue = VecDeque::from([0]);
    let mut reached = 0;
    while let Some(node) = queue.pop_front() {
        if !mem::replace(&mut is_seen[node], true) {
            reached += 1;
            queue.extend(&neighbours[node]);
        }
    }
    println!("reached {reached}");
    Ok(())
}

/// Runs `uses` vectors through as many dense layers as the input has weights for.
pub fn infer(uses: usize) -> Result {
    let scale = 5.0 / (WIDTH as f32).sqrt();
    let weight = |word| (word as f32 / u32::MAX as f32 - 0.5) * scale;
    let weights: Vec<_> = read_words()?.into_iter().map(weight).collect();
    let mut vectors = vec![[1.0; WIDTH]; uses];
    for layer in weights.as_chunks::<WIDTH>().0.chunks_exact(WIDTH) {
        for vector in &mut vectors {
            let mut sums = [0.0_f32; WIDTH];
            for (input, row) in vector.iter().zip(layer) {
                for (sum, weight) in sums.iter_mut().zip(row) {
                    *sum += input * weight;
                }
            }
            *vector = sums.map(|sum| sum.max(0.0));
        }
    }
    println!("score {}", vectors.as_flattened().iter().sum::<f32>());
    Ok(())
}

fn read_words() -> Result<Vec<u32>> {
    let mut bytes = Vec::new();
    if io::stdin().read_to_end(&mut bytes)? == 0 {
        return Err("there is no input".into());
    }
    Ok(bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect())
}
