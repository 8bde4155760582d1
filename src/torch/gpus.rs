//! The GPUs that NVIDIA's driver shows. Asking takes none of their memory, and works when libtorch cannot use them.

use cudarc::driver::result::{self, DriverError, device};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

#[derive(serde::Serialize)]
pub(crate) struct Gpu {
    pub name: String,
    pub memory: u64,
    /// Major and minor.
    pub capability: [i32; 2],
}

#[derive(Default)]
pub(crate) struct Driver {
    /// The newest CUDA that it runs, as `1000 * major + 10 * minor`.
    pub cuda_version: i32,
    pub gpus: Vec<Gpu>,
}

impl Driver {
    /// Without a driver, or with all GPUs hidden, there are none. The error is the reason that it does not work.
    pub fn query() -> Result<Self, String> {
        // SAFETY: it only tries to load the driver's library.
        if !unsafe { sys::is_culib_present() } {
            return Ok(Self::default());
        }
        let absent = [sys::CUresult::CUDA_ERROR_NO_DEVICE, sys::CUresult::CUDA_ERROR_STUB_LIBRARY];
        match Self::describe() {
            Err(DriverError(code)) if absent.contains(&code) => Ok(Self::default()),
            described => described.map_err(|DriverError(code)| format!("{code:?}")),
        }
    }

    fn describe() -> Result<Self, DriverError> {
        result::init()?;
        let describe = |ordinal| {
            let gpu = device::get(ordinal)?;
            // SAFETY: `gpu` has just come from the driver.
            unsafe {
                let major =
                    device::get_attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
                let minor =
                    device::get_attribute(gpu, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
                Ok(Gpu {
                    name: device::get_name(gpu)?,
                    memory: device::total_mem(gpu)? as u64,
                    capability: [major, minor],
                })
            }
        };
        let mut cuda_version = 0;
        // SAFETY: it only writes to the reference.
        unsafe { sys::cuDriverGetVersion(&mut cuda_version) }.result()?;
        Ok(Self { cuda_version, gpus: (0..device::get_count()?).map(describe).collect::<Result<_, _>>()? })
    }

    pub fn version(&self) -> String {
        format!("{}.{}", self.cuda_version / 1000, self.cuda_version % 1000 / 10)
    }
}
