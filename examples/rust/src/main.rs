//! Classifies an 8x8 digit in Burn, with the model that burnjax trained from `configs/digits.toml`.
//!
//!     burnjax train configs/digits.toml --out runs/digits
//!     burnjax export runs/digits --format bpk
//!     cargo run --manifest-path examples/rust/Cargo.toml -- runs/digits < examples/rust/four.txt

use std::{env, error::Error, fs, io, path::PathBuf};

use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::pool::{MaxPool2d, MaxPool2dConfig};
use burn::nn::{BatchNorm, BatchNormConfig, Linear, LinearConfig, PaddingConfig2d};
use burn::prelude::*;
use burn::tensor::activation::{relu, softmax};

// The fields have the names and the nesting of burnjax's `models.ConvNet`.
#[derive(Module, Debug)]
struct ConvNet {
    blocks: Vec<ConvBlock>,
    head: Mlp,
}

#[derive(Module, Debug)]
struct ConvBlock {
    conv: Conv2d,
    norm: BatchNorm,
    pool: Option<MaxPool2d>,
}

#[derive(Module, Debug)]
struct Mlp {
    hidden: Vec<Linear>,
    output: Linear,
}

impl ConvNet {
    fn new(device: &Device) -> Self {
        let block = |channels: [usize; 2], pools: bool| ConvBlock {
            conv: Conv2dConfig::new(channels, [3, 3])
                .with_padding(PaddingConfig2d::Same)
                .with_bias(false)
                .init(device),
            norm: BatchNormConfig::new(channels[1]).init(device),
            pool: pools.then(|| MaxPool2dConfig::new([2, 2]).init()),
        };
        Self {
            blocks: vec![block([1, 32], true), block([32, 64], false)],
            head: Mlp {
                hidden: vec![LinearConfig::new(64 * 4 * 4, 128).init(device)],
                output: LinearConfig::new(128, 10).init(device),
            },
        }
    }

    fn forward(&self, mut images: Tensor<4>) -> Tensor<2> {
        for block in &self.blocks {
            images = relu(block.norm.forward(block.conv.forward(images)));
            if let Some(pool) = &block.pool {
                images = pool.forward(images);
            }
        }
        let mut features: Tensor<2> = images.flatten(1, 3);
        for layer in &self.head.hidden {
            features = relu(layer.forward(features));
        }
        self.head.output.forward(features)
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let run = PathBuf::from(env::args().nth(1).ok_or("Give the run's folder.")?);
    let device = Device::flex();
    let model = ConvNet::new(&device).try_load_file(run.join("model.bpk"))?;

    let preprocessing: serde_json::Value =
        serde_json::from_slice(&fs::read(run.join("preprocessing.json"))?)?;
    let number = |key: &str| preprocessing[key].as_f64().ok_or(format!("The run has no {key}."));
    let text = io::read_to_string(io::stdin())?;
    let pixels = text.split_whitespace().map(str::parse).collect::<Result<Vec<f32>, _>>()?;
    if pixels.len() != 64 {
        return Err(format!("Got {} pixels, but expected 64, from 0 to 16.", pixels.len()).into());
    }
    let image = Tensor::<4>::from_data(TensorData::new(pixels, [1, 1, 8, 8]), &device);

    let logits = model.forward((image - number("mean")?) / number("std")?);
    let (probability, digit) = softmax(logits, 1).max_dim_with_indices(1);
    println!("{} {:.6}", digit.into_scalar::<i64>(), probability.into_scalar::<f32>());
    Ok(())
}
