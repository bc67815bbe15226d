"""The paper's tables on BACH and BreaKHis, and the same tasks on new patients."""
