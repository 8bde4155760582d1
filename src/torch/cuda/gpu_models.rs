//! The data sheets of common GPUs.
//!
//! The sources are NVIDIA's data sheet of each product, and for the RTX cards its Ampere and Ada architecture white
//! papers. The network is one adapter for each GPU, as in the data sheets of the DGX A100 (200 Gb/s) and of the DGX
//! H100, H200 and B200 (400 Gb/s). Servers of PCIe cards are taken to share 200 Gb/s among eight.

use crate::error::{Result, bad_input};

/// One product. Every rate is the data sheet's peak, and a link's is for one direction.
#[derive(Debug)]
pub(crate) struct GpuModel {
    /// The name for `zrl plan --gpu`.
    pub name: &'static str,
    /// Words that all stand in the driver's name for this GPU. The first entry that matches applies.
    driver_words: &'static str,
    /// The GiB that a process can allocate, rounded down, which is less than the name says.
    pub memory_gib: f64,
    /// The TFLOP/s of dense bf16 matmuls with fp32 accumulation.
    pub bf16_tflops: f64,
    /// The TFLOP/s of fp32 without TF32.
    pub fp32_tflops: f64,
    pub memory_gb_per_second: f64,
    /// The rate of NVLink through a switch, if the GPU has that.
    pub nvlink_gb_per_second: Option<f64>,
    pub pcie_gb_per_second: f64,
    pub network_gb_per_second: f64,
    pub capability: [i32; 2],
}

/// A row has the fields in their order, with 0 for no NVLink.
const fn model(
    name: &'static str,
    driver_words: &'static str,
    figures: [f64; 7],
    capability: [i32; 2],
) -> GpuModel {
    let [
        memory_gib,
        bf16_tflops,
        fp32_tflops,
        memory_gb_per_second,
        nvlink,
        pcie_gb_per_second,
        network_gb_per_second,
    ] = figures;
    GpuModel {
        name,
        driver_words,
        memory_gib,
        bf16_tflops,
        fp32_tflops,
        memory_gb_per_second,
        nvlink_gb_per_second: if nvlink > 0.0 { Some(nvlink) } else { None },
        pcie_gb_per_second,
        network_gb_per_second,
        capability,
    }
}

#[rustfmt::skip]
const MODELS: [GpuModel; 15] = [
    model("a100-pcie-80gb", "A100 PCIE", [79.0,  312.0,  19.5, 1935.0, 0.0,   32.0, 3.1],  [8, 0]),
    model("a100-40gb",      "A100 40GB", [39.0,  312.0,  19.5, 1555.0, 300.0, 32.0, 25.0], [8, 0]),
    model("a100-80gb",      "A100",      [79.0,  312.0,  19.5, 2039.0, 300.0, 32.0, 25.0], [8, 0]),
    model("a10-24gb",       "A10",       [22.0,  125.0,  31.2, 600.0,  0.0,   32.0, 3.1],  [8, 6]),
    model("h100-nvl-94gb",  "H100 NVL",  [93.0,  835.0,  60.0, 3900.0, 0.0,   64.0, 3.1],  [9, 0]),
    model("h100-pcie-80gb", "H100 PCIE", [79.0,  756.0,  51.0, 2000.0, 0.0,   64.0, 3.1],  [9, 0]),
    model("h100-80gb",      "H100",      [79.0,  989.0,  67.0, 3350.0, 450.0, 64.0, 50.0], [9, 0]),
    model("h200-nvl-141gb", "H200 NVL",  [139.0, 835.0,  60.0, 4800.0, 0.0,   64.0, 3.1],  [9, 0]),
    model("h200-141gb",     "H200",      [139.0, 989.0,  67.0, 4800.0, 450.0, 64.0, 50.0], [9, 0]),
    model("gh200-96gb",     "GH200",     [94.0,  989.0,  67.0, 4000.0, 0.0,   450.0, 50.0], [9, 0]),
    model("b200-180gb",     "B200",      [178.0, 2250.0, 75.0, 7700.0, 900.0, 64.0, 50.0], [10, 0]),
    model("l40s-48gb",      "L40S",      [44.0,  362.0,  91.6, 864.0,  0.0,   32.0, 3.1],  [8, 9]),
    model("l4-24gb",        "L4",        [22.0,  121.0,  30.3, 300.0,  0.0,   32.0, 3.1],  [8, 9]),
    model("rtx-4090-24gb",  "RTX 4090",  [23.0,  165.0,  82.6, 1008.0, 0.0,   32.0, 3.1],  [8, 9]),
    model("rtx-3090-24gb",  "RTX 3090",  [23.0,  71.0,   35.6, 936.0,  0.0,   32.0, 3.1],  [8, 6]),
];

impl GpuModel {
    /// The GPU whose rates stand in for those of an unknown one.
    pub const TYPICAL: &Self = &MODELS[2];

    /// Finds a GPU by the name that its driver gives. A MIG slice has only part of its GPU, and so is unknown.
    pub fn of_driver(name: &str) -> Option<&'static Self> {
        let has_word = |word: &str| name.split([' ', '-']).any(|own| own.eq_ignore_ascii_case(word));
        MODELS.iter().find(|model| model.driver_words.split(' ').all(has_word) && !has_word("MIG"))
    }

    /// Finds a GPU by a user's name for it. Case and hyphens do not count, nor does the memory if there is only one size.
    pub fn named(name: &str) -> Result<&'static Self> {
        let is_named =
            |own: &str| own.replace('-', "").eq_ignore_ascii_case(&name.replace(['-', ' ', '_'], ""));
        let matches = |model: &&Self| {
            is_named(model.name) || model.name.rsplit_once('-').is_some_and(|(product, _)| is_named(product))
        };
        if let [model] = MODELS.iter().filter(matches).collect::<Vec<_>>()[..] {
            return Ok(model);
        }
        let names: Vec<_> = MODELS.iter().map(|model| model.name).collect();
        bad_input!(
            "--gpu {name} is not one of {}. For another GPU, give --device-memory and set train.rates",
            names.join(", ")
        )
    }

    pub fn peak_flops(&self) -> f64 {
        self.bf16_tflops * 1e12
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_found_by_whole_words_of_the_drivers_name() {
        for (name, expected) in [
            ("NVIDIA A100-SXM4-80GB", Some("a100-80gb")),
            ("NVIDIA A100-SXM4-40GB", Some("a100-40gb")),
            ("NVIDIA H100 80GB HBM3", Some("h100-80gb")),
            ("NVIDIA H100 PCIe", Some("h100-pcie-80gb")),
            ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
            ("NVIDIA L40", None),
        ] {
            assert_eq!(GpuModel::of_driver(name).map(|model| model.name), expected, "{name}");
        }
    }

    #[test]
    fn a_users_name_may_be_short_but_not_ambiguous() {
        let found =
            ["H100", "rtx4090", "a100-40gb", "a100", "h1"].map(|name| Some(GpuModel::named(name).ok()?.name));
        assert_eq!(found, [Some("h100-80gb"), Some("rtx-4090-24gb"), Some("a100-40gb"), None, None]);
    }
}
