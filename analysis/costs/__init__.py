"""One model of why each piece of a step took as long as it did, and what removing a part of it gains."""
