"""Click prediction. These modules need pyarrow."""
