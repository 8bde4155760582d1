//! NVRTC, the CUDA compiler that comes with every CUDA build of torch. It needs neither a toolkit nor a GPU.

use cudarc::nvrtc::result::{self, NvrtcError};
use cudarc::nvrtc::sys;

use crate::activity::{Blocker, blocked_on};
use crate::error::{Error, Result};
use crate::torch::ffi;

/// Proof that NVRTC's library is loaded.
pub(crate) struct Nvrtc {
    /// The major and minor version.
    pub version: [i32; 2],
}

/// A program in a GPU's machine code.
pub(crate) struct Compiled {
    pub cubin: Vec<u8>,
    /// The log holds the warnings and register counts that NVRTC printed.
    #[cfg(test)]
    pub log: String,
}

/// A program that NVRTC holds, until this is dropped.
struct Program(sys::nvrtcProgram);

impl Nvrtc {
    pub fn load() -> Result<Self> {
        ffi::zrl_nvrtc_preload();
        // SAFETY: the call only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Failure("libnvrtc is neither beside torch nor on the loader's path".into()));
        }
        let [mut major, mut minor] = [0; 2];
        // SAFETY: the call only writes to the two references.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result().map_err(failure)?;
        Ok(Self { version: [major, minor] })
    }

    /// Compiles CUDA C++. The `options` must name a real architecture, such as `sm_90`.
    pub fn compile(&self, source: &str, options: &[String]) -> Result<Compiled> {
        let _compiling = blocked_on(Blocker::Unwatched);
        let source = ffi::c_string(source);
        let program = Program(result::create_program(&source, Some(c"zrl.cu")).map_err(failure)?);
        // SAFETY: the program is live, and so is its source.
        let (outcome, log) =
            unsafe { (result::compile_program(program.0, options), result::get_program_log(program.0)) };
        let log: Vec<_> =
            log.map_err(failure)?.into_iter().map(|byte| byte as u8).filter(|&byte| byte != 0).collect();
        let log = String::from_utf8_lossy(&log);
        if let Err(NvrtcError(code)) = outcome {
            return Err(Error::Failure(format!(
                "NVRTC fails with {code:?}: {}",
                log.lines().next().unwrap_or("")
            )));
        }

        let mut size = 0;
        // SAFETY: the program is compiled, and the buffer has the size that NVRTC asks for.
        unsafe {
            sys::nvrtcGetCUBINSize(program.0, &mut size).result().map_err(failure)?;
            let mut cubin = vec![0_u8; size];
            sys::nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast()).result().map_err(failure)?;
            Ok(Compiled {
                cubin,
                #[cfg(test)]
                log: log.into(),
            })
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

fn failure(NvrtcError(code): NvrtcError) -> Error {
    Error::Failure(format!("NVRTC fails with {code:?}"))
}
